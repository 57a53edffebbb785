"""What is assumed of torch, Lightning and TensorBoard beyond their documentation. A failure here says what moved.

The internals of the two FSDPs and of DDP's communication hooks need processes, and are held in `two_ranks`.
"""

import inspect

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tensorboard.backend.event_processing import data_ingester
from torch import nn
from torch.distributed.algorithms.join import Joinable
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from torch.utils.tensorboard import SummaryWriter

from lightning_pergrad.base import torch_internals
from tests.training import Task, loader, trainer


def linear():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    return layer, x, layer(x)


def test_a_node_shows_what_it_saved_and_can_be_called():
    _, x, out = linear()
    node = out.grad_fn
    assert (node.name(), node._saved_mat1.data_ptr(), node._saved_mat2_sym_strides) == (
        "AddmmBackward0",
        x.data_ptr(),
        (1, 3),
    )
    assert tuple(node._input_metadata[0].shape) == (4, 2)
    assert torch.allclose(node(torch.ones(4, 2))[2], x.T @ torch.ones(4, 2))
    assert node._sequence_nr() == torch._C._autograd._get_sequence_nr() - 1


def test_negative_saved_integers_come_back_unsigned_or_as_they_were():
    assert linear()[2].transpose(-1, 0).grad_fn._saved_dim0 in (-1, 2**64 - 1)


def test_a_hook_can_ask_about_the_running_pass_and_queue_work_for_its_end():
    (layer, _, out), seen = linear(), []
    accumulator, other = (p.view_as(p).grad_fn.next_functions[0][0] for p in layer.parameters())

    def ask(_):
        seen.extend(map(torch._C._will_engine_execute_node, (accumulator, other)))
        seen.extend([torch._C._current_graph_task_id() >= 0, torch._C._autograd._get_current_graph_task_keep_graph()])
        seen.append(torch.autograd._is_checkpoint_valid())
        torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(layer.weight.grad is not None))

    out.grad_fn.register_prehook(ask)
    out.sum().backward(inputs=[layer.weight], retain_graph=True)
    assert seen == [True, False, True, True, False, True]
    assert accumulator.variable is layer.weight


def test_dispatch_modes_form_a_stack():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func._schema.name)
            return func(*args, **(kwargs or {}))

    mode, seen = Mode(), []
    _push_mode(mode)
    torch.ones(1)
    assert _get_current_dispatch_mode_stack() == [mode]
    assert (_pop_mode(), seen) == (mode, ["aten::ones"])


def test_checkpoints_leave_holders_or_a_function_to_run():
    layer, x, _ = linear()
    out = checkpoint.checkpoint(layer, x, use_reentrant=False)
    saved = out.grad_fn._raw_saved_mat1  # Valid only while the node lives.
    assert isinstance(saved.data, checkpoint._Holder)
    assert checkpoint._Holder().handles == {}
    node = checkpoint.checkpoint(layer, x.requires_grad_(), use_reentrant=True).grad_fn
    assert (node._forward_cls, node.run_function) == (checkpoint.CheckpointFunction, layer)
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_autocast_can_be_seen_and_switched_off():
    with torch.autocast("cpu"):
        assert torch._C._is_any_autocast_enabled()
        with torch._C._DisableAutocast():
            assert linear()[2].dtype == torch.float32


def test_versions_and_fused_norms():
    tensor = torch.ones(4)
    assert tensor.mul_(2)._version == tensor[1:]._base._version == 1
    assert torch._foreach_pow(torch._foreach_norm([tensor]), 2) == (16,)


def test_every_hook_takes_a_number_from_one_counter_and_a_nodes_hooks_share_a_table():
    node, before = linear()[2].grad_fn, RemovableHandle.next_id
    first, second = node.register_prehook(print), node.register_prehook(repr)
    assert RemovableHandle.next_id == before + 2
    assert list(first.hooks_dict_ref().values()) == [print, repr] == list(second.hooks_dict_ref().values())


def test_function_modes_form_a_stack_and_can_be_switched_off():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    mode, seen = Mode(), []
    torch_internals.push_function_mode(mode)
    torch.ones(1)
    with torch_internals.without_function_modes():
        torch.zeros(1)
    assert torch_internals.function_modes() == [mode]
    assert (torch_internals.pop_function_mode(), seen) == (mode, [torch.ones])


def test_transforms_can_be_seen():
    assert (
        torch.vmap(lambda x: x * torch_internals.is_transforming())(torch.ones(1)) != torch_internals.is_transforming()
    )


def test_ddp_shows_whether_it_joins():
    assert "self._join_config = " in inspect.getsource(Joinable.__init__)


def test_a_writer_forgets_its_files_when_all_writers_is_cleared():
    with SummaryWriter("logs") as writer:
        first, writer.all_writers = writer.file_writer, None
        writer.add_scalar("a", 1)
        assert writer.file_writer is not first
        first.close()


def test_every_private_name_is_there():
    assert torch_internals.missing() == []


def test_compiled_code_is_marked():
    assert "_orig_mod" in torch.compile(nn.Identity(), backend="eager")._modules
    assert "_torchdynamo_orig_callable" in vars(torch.compile(lambda: None, backend="eager"))


def test_a_loader_draws_from_its_batch_sampler_and_keeps_persistent_workers_in_one_place():
    data = DataLoader(range(4), 2)
    assert (data._index_sampler, data._auto_collation, data._iterator) == (data.batch_sampler, True, None)
    assert "self._iterator._reset(self)" in inspect.getsource(DataLoader.__iter__)


def test_lightnings_step_axis_accumulation_and_loaders():
    def note(fitted, *_):
        loop = fitted.fit_loop
        seen.append((loop.epoch_loop._batches_that_stepped, loop._should_accumulate(), loop._combined_loader.flattened))

    seen, data = [], loader()
    trainer([LambdaCallback(on_train_batch_end=note)], accumulate_grad_batches=2).fit(Task(), data)
    assert seen == [(0, True, [data]), (0, False, [data]), (1, False, [data])]


@pytest.mark.parametrize(("kind", "kept"), [("scalars", 1000), ("histograms", 500), ("pergrad", None)])
def test_tensorboard_keeps_only_a_sample_of_each_tag(kind, kept):
    assert data_ingester.DEFAULT_TENSOR_SIZE_GUIDANCE.get(kind) == kept
    assert list(data_ingester.DEFAULT_SIZE_GUIDANCE.values()) == [10]
