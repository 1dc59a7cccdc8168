"""One file for each algorithm, holding its equations and nothing else."""

from .adabelief import AdaBelief
from .adadelta import Adadelta
from .adafactor import Adafactor
from .adagrad import Adagrad
from .adam import Adam
from .adamax import Adamax
from .adamw import AdamW
from .adan import Adan
from .ademamix import AdEMAMix
from .adopt import ADOPT
from .debiased_momentum import DebiasedMomentum
from .ftrl import Ftrl
from .lamb import Lamb
from .lars import LARS
from .lion import Lion
from .lookahead import Lookahead
from .momentum import Momentum
from .muon import Muon
from .nadam import Nadam
from .prodigy import Prodigy
from .radam import RAdam
from .rmsprop import RMSprop
from .schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from .sgd import SGD
from .shampoo import Shampoo
from .soap import SOAP
from .yogi import Yogi

__all__ = [
    "ADOPT",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "DebiasedMomentum",
    "Ftrl",
    "Lamb",
    "Lion",
    "Lookahead",
    "Momentum",
    "Muon",
    "Nadam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
    "Yogi",
]
