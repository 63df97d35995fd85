"""SGLang finds a model class by the architecture's name."""

from samebits.models import FAMILIES
from samebits.sglang_plugin.model import ExactModel

EntryClass = [type(family.architectures[kind], (ExactModel,), {}) for kind, family in FAMILIES.items()]
