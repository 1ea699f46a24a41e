from tests.tiny.trex import settings

__all__ = ["settings"]
