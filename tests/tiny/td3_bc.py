from tests.tiny.bc import settings

__all__ = ["settings"]
