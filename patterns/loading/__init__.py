"""Steps that wait for their data."""

from .per_row_dataloader import PerRowDataLoader
from .sync_dataloader import SyncDataLoader

__all__ = ["PerRowDataLoader", "SyncDataLoader"]
