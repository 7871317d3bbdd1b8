"""Images of many sizes, in files or in memory, and how they become batches."""

from truestep.loader.images.columns import DecodedImages, ImageColumn, ImageFiles, folder_columns

__all__ = ["DecodedImages", "ImageColumn", "ImageFiles", "folder_columns"]
