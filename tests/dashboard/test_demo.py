import pytest
import torch

from lightning_pergrad.demo import Digits


def test_the_demo_changes_just_the_samples_that_it_names():
    data = Digits(wrong_labels=40, unscaled=1, noisy=12, duplicates=10, stamped=15, unlabelled=3)
    (images, labels), (clean_images, clean_labels) = data.dataset.tensors, Digits().dataset.tensors
    sizes = {cause: len(samples) for cause, samples in data.faults.items()}
    assert sizes == {"label": 39, "input": 13, "rare": 15, "duplicate": 20, "empty": 3}
    named = set().union(*data.faults.values())
    changed = set(((images != clean_images).flatten(1).any(1) | (labels != clean_labels)).nonzero()[:, 0].tolist())
    assert (len(named), changed - named, len(named - changed)) == (90, set(), 10)
    twins = images[sorted(data.faults["duplicate"])].flatten(1)
    assert torch.cdist(twins, twins).kthvalue(2).values.max() < 0.2
    assert data.planted == Digits(wrong_labels=40).planted


def test_more_faults_than_samples_are_refused():
    with pytest.raises(ValueError, match="wrong_labels and duplicates must be at most 1797"):
        Digits(wrong_labels=1000, duplicates=400)
