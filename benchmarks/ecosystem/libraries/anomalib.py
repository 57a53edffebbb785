"""A student that matches a pretrained teacher's features."""

from pathlib import Path

from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Stfpm
from torchvision.utils import save_image

from benchmarks.ecosystem.inputs import BATCH, FAULTY, QUIET, digits_and_noise

PLANTED = {f"{index:03}.png" for index in FAULTY}
IS_SUMMED = True
Stfpm()  # The first run is not to differ from the others by a download.


def train(callbacks):
    Path("good").mkdir()
    for index, image in enumerate(digits_and_noise(16)):
        save_image(image, f"good/{index:03}.png")
    splits = {"test_split_mode": "none", "val_split_mode": "none"}
    data = Folder("digits", "good", root=".", train_batch_size=BATCH, num_workers=0, **splits)
    model = Stfpm(layers=["layer1"], pre_processor=Stfpm.configure_pre_processor((32, 32)))
    Engine(callbacks=callbacks, max_epochs=2, limit_val_batches=0, **QUIET).fit(model, datamodule=data)


def keys(batch):
    return [Path(path).name for path in batch.image_path]
