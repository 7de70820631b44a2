"""Files from the Hugging Face hub. Only the hub's own "not found" means that a file does not exist."""

import os
import re
from pathlib import Path

from nightrun import storage
from nightrun.data.hub_privacy import keep_hub_private
from nightrun.errors import InputError

_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


class NotOnHub(InputError):
    """The hub has no such repository, or does not show it to this user."""


def could_be_on_hub(name: str) -> bool:
    """`runs/plyas` has the form of a hub name, but beside a folder `runs` it is a misspelt path."""
    return bool(_NAME.fullmatch(name)) and not os.path.isdir(os.path.dirname(name))


def download(repository: str, file: str) -> Path | None:
    """The file in the hub's cache, or None if the repository lacks it. An outage is waited for, and then raised."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, RepositoryNotFoundError

    keep_hub_private()

    def attempt() -> Path | None:
        try:
            return Path(hf_hub_download(repository, file))
        except LocalEntryNotFoundError as error:  # the client's word for any request that failed, with no cached copy
            cause = error.__cause__ or error
            # Offline, the user has said that the cache is all there is. The cache also remembers what the hub lacks.
            if _status(cause) == 404 or constants.HF_HUB_OFFLINE or try_to_load_from_cache(repository, file):
                return None
            raise cause from None
        except EntryNotFoundError:
            return None
        except Exception as error:  # the classes differ between releases of the client and of its HTTP library
            if isinstance(error, RepositoryNotFoundError | ValueError) or _status(error) == 404:
                raise NotOnHub(f"Hugging Face did not supply it ({storage.reason(error)})") from error
            raise

    return storage.retry(attempt, f"hf://{repository}/{file}")


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
