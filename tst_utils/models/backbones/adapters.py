"""A PEFT adapter, merged into its base model so that the result stands alone."""

import re
import warnings
from typing import Any

from torch import nn

from tst_utils.errors import TstError, some


def is_adapter(source: str) -> bool:
    from transformers.utils import find_adapter_config_file

    return find_adapter_config_file(source) is not None


class Adapter:
    def __init__(self, source: str) -> None:
        try:
            import peft
        except ImportError:
            raise TstError(f"hf:{source} is a PEFT adapter, and merging it needs `pip install peft`.") from None
        self.source, self._peft = source, peft
        self._config = peft.PeftConfig.from_pretrained(source)
        self._weights = peft.load_peft_weights(source, "cpu")
        self.base = self._config.base_model_name_or_path or ""
        if not self.base or is_adapter(self.base):
            raise TstError(f"The adapter hf:{source} names no base model. Set base_model_name_or_path in its config.")

    def place_of(self, file: str) -> str:
        """The adapter's own folder if that has the file, and else the base model's."""
        from transformers.utils import cached_file

        found = cached_file(self.source, file, _raise_exceptions_for_missing_entries=False)
        return self.source if found else self.base

    @property
    def outputs(self) -> int | None:
        """Of the classifier that was saved with it."""
        heads = [tensor for key, tensor in self._weights.items() if re.search(r"classifier(\.\w+)?\.weight$", key)]
        matrices = [tensor for tensor in heads if tensor.ndim > 1]
        return len(matrices[-1]) if matrices and self._config.modules_to_save else None

    def has(self, key: str) -> bool:
        return f"base_model.model.{key}" in self._weights

    def merged_into(self, network: nn.Module) -> nn.Module:
        adapted: Any = self._peft.PeftModel(network, self._config)
        with warnings.catch_warnings(action="ignore"):  # Of the keys that are checked below.
            report = adapted.load_adapter(self.source, "default", torch_device="cpu")
        if unmatched := [*report.unexpected_keys, *report.missing_keys]:
            raise TstError(f"The adapter hf:{self.source} does not fit its base, {self.base}: {some(unmatched)}.")
        return adapted.merge_and_unload(safe_merge=True)
