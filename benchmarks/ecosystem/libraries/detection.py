"""Faster R-CNN with a feature pyramid."""

import lightning as L
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from benchmarks.ecosystem.inputs import BATCH, COUNT, FAULTY, QUIET

PLANTED = set(FAULTY)
#: How many regions each image of the latest batch has.
regions = []


def scene(index):
    """A red or a green square, on images of unequal sizes. The faulty ones have the other's label."""
    image, colour = 0.2 * torch.rand(3, 32, 32 + 4 * (index % 3)), index % 2
    (left, top), side = torch.randint(12, (2,)).tolist(), 12 + index % 8
    image[colour, top : top + side, left : left + side] = 1
    box, label = [left, top, left + side, top + side], 1 + (colour + (index in FAULTY)) % 2
    return image, {"boxes": torch.tensor([box]).float(), "labels": torch.tensor([label]), "image_id": index}


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        body = nn.Sequential(Conv2dNormActivation(3, 8, 5, 4), Conv2dNormActivation(8, 16, 3, 2))
        pool = MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=16, canonical_level=3)
        pool.register_forward_pre_hook(count_regions)
        self.net = FasterRCNN(
            BackboneWithFPN(body, {"0": "0", "1": "1"}, [8, 16], 16),
            min_size=32,
            max_size=64,
            rpn_anchor_generator=AnchorGenerator(((12,), (16,), (24,)), ((1.0,),) * 3),
            box_roi_pool=pool,
            box_head=TwoMLPHead(144, 32),
            box_predictor=FastRCNNPredictor(32, 3),
            box_batch_size_per_image=32,
        )

    def training_step(self, batch, index):
        regions.clear()
        return sum(self.net(list(batch[0]), list(batch[1])).values())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


def count_regions(pool, inputs):
    regions.extend(map(len, inputs[1]))


def train(callbacks):
    scenes = [scene(index) for index in range(COUNT)]
    loader = torch.utils.data.DataLoader(scenes, BATCH, True, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    L.Trainer(max_epochs=3, callbacks=callbacks, **QUIET).fit(Detector(), loader)


def keys(batch):
    return [target["image_id"] for target in batch[1]]


def owners(output, batch):
    return torch.repeat_interleave(torch.tensor(regions))[:, None] if regions else None
