"""Spares Triton's interpreter work that has no effect, which is about half of its time."""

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
