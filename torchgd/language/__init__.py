"""What a rule may say: values, options and state."""

from torchgd.language.group import Group
from torchgd.language.rule import RuleError
from torchgd.language.state import State
from torchgd.language.values import Operand, Value

__all__ = ["Group", "Operand", "RuleError", "State", "Value"]
