"""The model families. A new one is a file in this package and an entry in `FAMILIES`."""

from samebits.models.base import LanguageModel
from samebits.models.dense import Dense

FAMILIES: dict[str, type[LanguageModel]] = {kind: family for family in (Dense,) for kind in family.architectures}
