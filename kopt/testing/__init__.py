"""The contract that every kopt optimizer meets, for testing your own."""

from .contract import PROPERTIES, ContractError, SkipWarning, check_optimizer

__all__ = ["PROPERTIES", "ContractError", "SkipWarning", "check_optimizer"]
