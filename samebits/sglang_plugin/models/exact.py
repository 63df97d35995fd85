"""SGLang finds a model class by the architecture's name."""

from samebits.models import FAMILIES
from samebits.sglang_plugin.config import SHARED_KEYS
from samebits.sglang_plugin.model import ExactModel

_NAMES = [SHARED_KEYS, *(family.architectures[kind] for kind, family in FAMILIES.items())]
EntryClass = [type(name, (ExactModel,), {}) for name in _NAMES]
