"""numba compiler pipelines that run LLVM once for each kernel.

By default, numba optimizes every function twice and generates its machine code, and then repeats
both in each caller that inlines it.
"""

from __future__ import annotations

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """A kernel's LLVM module, which is optimized only after all its functions are linked."""

    def add_ir_module(self, ir_module: Any) -> None:
        if ir_module.name == "wrapper":  # It only unpacks the arguments, through Python's C API.
            for function in ir_module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _InlineLibrary(_KernelLibrary):
    """An LLVM module that is only linked into others, so it needs no machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # This caches a copy, with the original linkage.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()


class KernelCompiler(Compiler):
    """The `pipeline_class` of a function that is called from Python."""

    library_class: type[JITCodeLibrary] = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` into a `library_class`."""
        codegen = self.state.targetctx.codegen()
        self.state.library = self.library_class(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class InlineCompiler(KernelCompiler):
    """The `pipeline_class` of a function that is only inlined into kernels."""

    library_class = _InlineLibrary
