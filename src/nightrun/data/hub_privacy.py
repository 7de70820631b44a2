"""Keeps Hugging Face's libraries from sending anything but the requests for a model's files."""

import os


def keep_hub_private() -> None:
    """Switches off telemetry and the conversion service, for this process and those that it starts.

    For weights in a .bin file, transformers would post the model's name and the user's token to a service that opens a
    pull request on the model. Telemetry adds details of the machine to each request, on SageMaker its AWS account too.
    """
    from huggingface_hub import constants

    os.environ.update(DISABLE_SAFETENSORS_CONVERSION="1", HF_HUB_DISABLE_TELEMETRY="1")
    constants.HF_HUB_DISABLE_TELEMETRY = True  # the variable is only read when the library is imported
