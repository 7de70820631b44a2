"""Users' raw files to documents: find them, then read each in bounded memory."""

from nightrun.data.reading.discovery import find_files, find_inputs
from nightrun.data.reading.documents import Document, read_documents
from nightrun.data.reading.input_file import InputFile, reading
from nightrun.data.reading.source_files import find_source

__all__ = ["Document", "InputFile", "find_files", "find_inputs", "find_source", "read_documents", "reading"]
