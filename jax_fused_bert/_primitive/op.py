"""The factory: three JAX primitives, with all their rules, from a name and a reference.

The first primitive is the op. The others are its derivatives of any order, which are closed under
differentiation and transposition because derivatives commute:

- `<op>_jvp(operands, directions)`: the results, differentiated along each direction in turn.
- `<op>_vjp(operands, directions, cotangents)`: the operands' cotangents, differentiated likewise.

So every order and mixture of modes needs only forward mode of the reference and of its backward.
The plain gradient, a vjp with no direction, may have a handler of its own on CUDA.
"""

import functools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters.xla import apply_primitive
from jax.typing import DTypeLike

from jax_fused_bert._extension import FallbackWarning, forced_sm
from jax_fused_bert._primitive import lowering, padding, reference, route, typing_rules
from jax_fused_bert._primitive.custom_call import BackwardCall, CustomCall
from jax_fused_bert._primitive.reference import Arrays
from jax_fused_bert._primitive.signature import NUMBER, SAVED, Axes, Derivative, Shape, Signature

# Part of jit's cache key, so that forcing a kernel traces again.
forced_kernels = jax.make_user_context(())

# Every op, by each of its primitives that has a handler.
OPS: dict[Primitive, "Op"] = {}

Results = Mapping[str, tuple[DTypeLike | None, str]]


def numbering(shape: tuple[int, ...]) -> jax.Array:
    """uint32 entries that count themselves, as those of the operand `NUMBER` do."""
    return jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def refuse_derivative(op: str) -> NoReturn:
    raise TypeError(
        f"{op} has no gradient in 8 bits, which are for inference. Train in 16 or 32 bits and "
        "quantize afterwards, or put its inputs behind jax.lax.stop_gradient."
    )


class Arguments(NamedTuple):
    """A primitive's arguments by name. It is linear in each direction and in the cotangents."""

    operands: Arrays
    directions: tuple[Arrays, ...]
    cotangents: Arrays

    @classmethod
    def unflatten(cls, args: Sequence[Any], signature: Signature, of: Derivative) -> "Arguments":
        stream = iter(args)
        operands, *directions, cotangents = (
            {name: next(stream) for name in names}
            for names in (signature.operands, *of.directions, of.cotangents)
        )
        return cls(operands, tuple(directions), cotangents)

    def without_direction(self, index: int) -> tuple[Arrays, ...]:
        return self.directions[:index] + self.directions[index + 1 :]


class Op:
    """A fused op: its custom call on CUDA, and its reference everywhere else.

    Args:
      name: The handler's name in the extension.
      reference: `reference(operands, **options)` defines the op for one group, with any row axes.
        Operands and results are dictionaries; results are cast to their dtypes afterwards.
      backward: `backward(operands, cotangents, **options)`, for a reference with no reverse mode.
      backward_handler: Whether the extension has the handler `<name>_backward`.
      summed: The operands, besides parameters, whose gradients that handler sums over groups.
      xla: Where XLA is faster than the handler on CUDA. Its function must give what the op saves.
      activations: The operands that the kernels read only once the previous kernel has ended.
        They may read the others sooner, so no step of the same custom call may write those.
      linear_in: An operand in which the op is linear, in calls with no other floating-point one.
        Their derivatives do not keep it alive.
    """

    def __init__(
        self,
        name: str,
        reference: reference.Reference,
        backward: reference.Backward | None = None,
        *,
        backward_handler: bool = False,
        summed: Collection[str] = (),
        xla: route.XlaRule | None = None,
        activations: Collection[str] = (),
        linear_in: str = "",
    ):
        self.xla, self.activations, self.linear_in = xla, activations, linear_in
        self.name, self.reference, self.backward, self.summed = name, reference, backward, summed
        self.forward_p, self.jvp_p, self.vjp_p = map(self._define, ("", "_jvp", "_vjp"))
        for primitive in [self.forward_p, self.vjp_p][: 1 + backward_handler]:
            mlir.register_lowering(primitive, self.lower_kernel, platform="cuda")
            OPS[primitive] = self

    def __call__(
        self,
        operands: Mapping[str, tuple[Any, str]],
        results: Results,
        *,
        saves: Results | None = None,
        caller: str | None = None,
        use_kernels: bool = True,
        numbered: str = "",
        units: Mapping[str, int] | None = None,
        **options: Any,
    ) -> dict[str, jax.Array]:
        """Checks shapes and binds the primitive.

        Args:
          operands: Each operand's array, or None to leave it out, and its axes.
          results: Each result's dtype, or None to leave it out, and its axes.
          saves: Likewise, what the backward handler needs from the forward one: some of `results`,
            and others that are computed only under differentiation. The reference reads none.
          caller: The function that errors name, if not the op.
          use_kernels: If false, the reference runs on CUDA too.
          numbered: The axes of the operand `NUMBER`, if there is to be one. It counts its entries
            in uint32, and so stays the same however the call is later mapped or sharded.
          units: Axes to pad with zeros up to a multiple, which the results lose again.
          **options: Static bools, ints, floats and strings, for both the reference and the handler.
        """

        def items(results: Results) -> tuple[tuple[str, Axes, np.dtype], ...]:
            return tuple(
                (name, Axes.parse(axes), np.dtype(dtype))
                for name, (dtype, axes) in results.items()
                if dtype is not None
            )

        arrays = {
            name: x if isinstance(x, jax.Array) else jnp.asarray(x)
            for name, (x, _) in operands.items()
            if x is not None
        }
        signature = Signature(
            tuple((name, Axes.parse(operands[name][1])) for name in arrays),
            items(results),
            tuple(options.items()),
            forced_kernels.value,
            forced_sm.value,
            use_kernels,
            items(saves) if saves and use_kernels else (),
        )
        signature.check_shapes(caller or self.name, arrays)
        if numbered:
            shape = signature.full_shape(axes := Axes.parse(numbered), arrays)
            arrays[NUMBER] = numbering(shape)
            signature = signature._replace(operand_items=(*signature.operand_items, (NUMBER, axes)))

        def run(arrays: Arrays) -> Arrays:
            return self._bind(signature, Arguments(typing_rules.vary_together(arrays), (), {}))

        return padding.in_whole_units(run, signature, arrays, units) if units else run(arrays)

    def _define(self, suffix: str) -> Primitive:
        primitive = Primitive(f"fused_{self.name}{suffix}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        if suffix:
            ad.primitive_transposes[primitive] = self._transpose
        mlir.register_lowering(primitive, self.lower_reference)
        return primitive

    def _bind(self, signature: Signature, args: Arguments, wrt: Sequence[str] = ()) -> Arrays:
        of = Derivative(tuple(map(tuple, args.directions)), tuple(args.cotangents), tuple(wrt))
        primitive = self.vjp_p if wrt else self.jvp_p if args.directions else self.forward_p
        parts = (args.operands, *args.directions, args.cotangents)
        flat = [array for part in parts for array in part.values()]
        outputs = primitive.bind(*flat, signature=signature, of=of)
        return dict(zip(wrt or signature.results, outputs, strict=True))

    def _abstract_eval(self, *avals: Any, signature: Signature, of: Derivative) -> list[Any]:
        operands = Arguments.unflatten(avals, signature, of).operands
        if of.wrt:
            return [operands[name].update(weak_type=False) for name in of.wrt]
        return list(typing_rules.result_types(self.name, signature, operands).values())

    def _batch(
        self, axis: Any, flat: Any, flat_dims: Any, *, signature: Signature, of: Derivative
    ) -> tuple[list[Any], list[int | None]]:
        """Adds a leading axis in front. Unmapped operands broadcast along it, uncopied."""
        args = Arguments.unflatten(flat, signature, of)
        if all(dim is None for dim in flat_dims):
            outputs = self._bind(signature, args, of.wrt)
            return list(outputs.values()), [None] * len(outputs)
        dims = Arguments.unflatten(flat_dims, signature, of)
        # A tangent has its operand's shape, and each example gets a cotangent of its own.
        mapped = set(of.wrt).union(
            name
            for part in (dims.operands, *dims.directions)
            for name, dim in part.items()
            if dim is not None
        )

        def front(array: jax.Array, dim: int | None) -> jax.Array:
            return batching.bdim_at_front(array, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

        ranks = {
            name: args.operands[name].ndim - len(axes.named) - (dims.operands[name] is not None)
            for name, axes in signature.operands.items()
        }
        added = {name: range(1, 1 + max(ranks.values()) - ranks[name]) for name in ranks}

        def align(arrays: Arrays, dims: Arrays) -> Arrays:
            return arrays | {
                name: jax.lax.expand_dims(front(array, dims[name]), added[name])
                for name, array in arrays.items()
                if name in mapped
            }

        aligned = Arguments(
            align(args.operands, dims.operands),
            tuple(map(align, args.directions, dims.directions)),
            {name: front(x, dims.cotangents[name]) for name, x in args.cotangents.items()},
        )
        outputs = self._bind(signature, aligned, of.wrt)
        outputs |= {name: jax.lax.squeeze(outputs[name], added[name]) for name in of.wrt}
        return list(outputs.values()), [0] * len(outputs)

    def _jvp(
        self, primals: Any, flat_tangents: Any, *, signature: Signature, of: Derivative
    ) -> tuple[list[Any], list[Any]]:
        args = Arguments.unflatten(primals, signature, of)
        tangents = Arguments.unflatten(flat_tangents, signature, of)

        def nonzero(arrays: Arrays) -> Arrays:
            return {name: x for name, x in arrays.items() if not isinstance(x, ad.Zero)}

        terms = []
        if direction := nonzero(tangents.operands):
            terms.append(args._replace(directions=(*args.directions, direction)))
        for index, direction in enumerate(map(nonzero, tangents.directions)):
            if direction:
                terms.append(args._replace(directions=(*args.without_direction(index), direction)))
        if cotangents := nonzero(tangents.cotangents):
            terms.append(args._replace(cotangents=cotangents))
        dtypes = (*(jax.typeof(x).dtype for x in primals), *signature.result_dtypes.values())
        if terms and any(dtype.itemsize == 1 and dtype != jnp.bool_ for dtype in dtypes):
            refuse_derivative(self.name)
        saves = bool(terms) and of == Derivative()
        found = self._bind(signature.saving() if saves else signature, args, of.wrt)
        outputs = [found[name] for name in of.wrt or signature.results]
        if not terms:
            return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
        if saves:
            saved = {SAVED + x: jax.lax.stop_gradient(found[x]) for x, *_ in signature.saved_items}
            operands = args.operands | self._stand_in(args.operands, outputs[0]) | saved
            terms = [term._replace(operands=operands) for term in terms]
            signature = signature.with_saved()
        parts = zip(*(self._bind(signature, term, of.wrt).values() for term in terms), strict=True)
        return outputs, [functools.reduce(jnp.add, part) for part in parts]

    def _stand_in(self, operands: Arrays, out: jax.Array) -> Arrays:
        """A linear op's derivatives need only its operand's type, which the result can supply."""
        types = {name: jax.typeof(x) for name, x in operands.items()}
        floats = {name: x for name, x in types.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        if floats != {self.linear_in: jax.typeof(out)}:
            return {}
        return {self.linear_in: jax.lax.stop_gradient(out)}

    def _transpose(
        self, flat_cotangents: Any, *flat: Any, signature: Signature, of: Derivative
    ) -> list[Any]:
        args = Arguments.unflatten(flat, signature, of)
        seeds = {
            name: cotangent
            for name, cotangent in zip(of.wrt or signature.results, flat_cotangents, strict=True)
            if not isinstance(cotangent, ad.Zero)
        }
        if not seeds:
            return [None] * len(flat)
        linear_parts = (*args.directions, args.cotangents)
        unknown = [[n for n, x in p.items() if ad.is_undefined_primal(x)] for p in linear_parts]
        index = next(index for index, names in enumerate(unknown) if names)
        others = args.without_direction(index)
        if not of.wrt:
            found = self._bind(signature, Arguments(args.operands, others, seeds), unknown[index])
        elif index < len(args.directions):
            swapped = args._replace(directions=(*others, seeds))
            found = self._bind(signature, swapped, unknown[index])
        else:
            found = self._bind(signature, Arguments(args.operands, (*others, seeds), {}))
        return [None] * len(args.operands) + [
            found[name] if name in names else None
            for part, names in zip(linear_parts, unknown, strict=True)
            for name in part
        ]

    def lower_reference(
        self,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        signature: Signature,
        of: Derivative,
        xla: reference.Reference | None = None,
    ) -> list[Any]:
        """The lowering rule on every platform but CUDA, and of derivatives with no handler."""
        definition = xla or self.reference

        def evaluate(*flat: jax.Array) -> list[jax.Array]:
            args = Arguments.unflatten(flat, signature, of)
            if 0 in next(iter(signature.result_shapes(args.operands).values())):
                return [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out]
            if of.wrt:
                function = reference.pullback(
                    signature, definition, self.backward, args.cotangents, of.wrt
                )
            else:
                function = reference.forward(signature, definition)
            outputs = functools.reduce(reference.along, args.directions, function)(args.operands)
            return [outputs[name] for name in of.wrt or signature.results]

        return lowering.lower_function(evaluate, ctx, *values)

    def custom_call(
        self, avals: Sequence[Any], signature: Signature, of: Derivative, cuts: Shape = ()
    ) -> CustomCall:
        """The handler's call for one of the primitives in `OPS`, cut for several devices."""
        operands = Arguments.unflatten(avals, signature, of).operands
        if not of.wrt:
            return CustomCall(self.name, signature, operands, cuts)
        return BackwardCall(self.name, signature, operands, cuts, of, self.summed)

    def lower_kernel(
        self, ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature, of: Derivative
    ) -> list[Any]:
        """The lowering rule on CUDA of the primitives in `OPS`."""
        operands = Arguments.unflatten(ctx.avals_in, signature, of).operands
        cuts = lowering.choose_cuts(ctx, self.name, signature, operands)
        call = self.custom_call(ctx.avals_in, signature, of, cuts)
        if (chosen := route.choose(call, self.xla, "cuda")).kind == "kernel":
            return lowering.lower_custom_call(call, ctx, *values)
        if chosen.is_fallback:
            message = f"{call.handler} runs its jax.numpy reference on the GPU: {chosen.reason}."
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return self.lower_reference(ctx, *values, signature=signature, of=of, xla=chosen.function)
