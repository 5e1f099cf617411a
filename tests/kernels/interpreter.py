"""Spares Triton's interpreter work that has no effect, which is most of its time."""

import dataclasses
import functools


@functools.cache
def speed_up_interpreter():
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and drops the result unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of all types to look one up.
    look_up, numpy_types = interpreter._get_np_dtype, {}

    def numpy_type(triton_type):
        if (name := triton_type.scalar.name) not in numpy_types:
            numpy_types[name] = look_up(triton_type)
        return numpy_types[name]

    interpreter._get_np_dtype = numpy_type

    # It patches `triton.language` at each call of a device function. A patch lasts for the launch.
    function, patched_for = interpreter.InterpretedFunction, set()
    patch_and_call, launch = function.__call__, function.run

    def call(self, *args, **kwargs):
        if self in patched_for:
            return self.rewrite()(*args, **kwargs)
        patched_for.add(self)
        return patch_and_call(self, *args, **kwargs)

    def run(self, *args, **kwargs):
        patched_for.clear()
        return launch(self, *args, **kwargs)

    function.__call__, function.run = call, run

    _remember_shapes()


def _remember_shapes():
    """Each operation checks and names the shape of its result, of which there are only a few."""
    from triton.language.core import block_type, constexpr, tensor

    describe_block, describe_tensor = block_type.__init__, tensor.__init__
    blocks, tensors = {}, {}

    def make_block(self, element_ty, shape):
        sizes = [size.value if type(size) is constexpr else size for size in shape]
        # With the types, since Triton refuses a size of 16.0.
        if (key := (element_ty.name, type(shape), *sizes, *map(type, sizes))) not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def make_tensor(self, handle, type):
        if type.name not in tensors:
            describe_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    block_type.__init__, tensor.__init__ = make_block, make_tensor
