from typing import Any


def for_transformers(cls: Any) -> Any:
    return cls.config_class()
