"""The fields of config.json that a model carries only so that it is saved with them."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Self

# What transformers writes into most configs. No value that loads here changes a result there.
_BOILERPLATE = {
    "_name_or_path",
    "_num_labels",
    "_attn_implementation_autoset",
    "transformers_version",
    "torch_dtype",
    "finetuning_task",
    "gradient_checkpointing",
    "use_cache",
    "output_past",
    "bos_token_id",
    "eos_token_id",
    "position_embedding_type",
    "is_decoder",
    "add_cross_attention",
    "pruned_heads",
    "relative_attention_num_buckets",
    "sinusoidal_pos_embds",
    "tie_weights_",
}


class OtherFields(str):
    """A JSON object as text, which cannot change and so can be a static part of a pytree.

    `jit` gives its result the static parts of the first equal arguments that it saw. Models that
    differ in a field such as `problem_type` must therefore be unequal, or one would be saved with
    the other's. Boilerplate and nulls are not compared, so that most models of one architecture
    can still meet in a tree map.
    """

    @classmethod
    def of(cls, fields: Mapping[str, Any] | str) -> Self:
        if isinstance(fields, cls):
            return fields
        return cls(json.dumps(dict(json.loads(fields) if isinstance(fields, str) else fields)))

    @functools.cached_property
    def _compared(self) -> str:
        fields = json.loads(self).items()
        fields = {name: x for name, x in fields if name not in _BOILERPLATE and x is not None}
        return json.dumps(fields, sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OtherFields) and self._compared == other._compared

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared)
