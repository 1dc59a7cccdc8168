"""The public names of `kopt`."""

from . import rules, schedules, testing
from .algorithms.adabelief import AdaBelief
from .algorithms.adadelta import Adadelta
from .algorithms.adafactor import Adafactor
from .algorithms.adagrad import Adagrad
from .algorithms.adam import Adam
from .algorithms.adamax import Adamax
from .algorithms.adamw import AdamW
from .algorithms.adan import Adan
from .algorithms.ademamix import AdEMAMix
from .algorithms.adopt import ADOPT
from .algorithms.debiased_momentum import DebiasedMomentum
from .algorithms.ftrl import Ftrl
from .algorithms.lamb import Lamb
from .algorithms.lars import LARS
from .algorithms.lion import Lion
from .algorithms.lookahead import Lookahead
from .algorithms.momentum import Momentum
from .algorithms.muon import Muon
from .algorithms.nadam import Nadam
from .algorithms.prodigy import Prodigy
from .algorithms.radam import RAdam
from .algorithms.rmsprop import RMSprop
from .algorithms.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from .algorithms.sgd import SGD
from .algorithms.shampoo import Shampoo
from .algorithms.soap import SOAP
from .algorithms.yogi import Yogi
from .integration import hooks as _hooks
from .integration import metrics as _metrics
from .integration.averaging import AveragedWeights
from .integration.options import with_options
from .integration.wrappers import LossScaleOptimizer
from .model.norms import refresh_batch_norm
from .model.roles import Role, set_role
from .optimizer import Optimizer
from .rules import Hyperparameters, State
from .rules.fields import flag, number, patterns, precision, size
from .settings.groups import Group

_hooks.install()
