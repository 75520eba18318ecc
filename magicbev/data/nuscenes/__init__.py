"""Datasets in nuScenes' format: the index, the reader and the writer."""

from magicbev.data.nuscenes.reader import Dataset
from magicbev.data.nuscenes.writer import DatasetWriter

__all__ = ["Dataset", "DatasetWriter"]
