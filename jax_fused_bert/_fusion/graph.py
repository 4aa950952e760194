"""A fused function as steps, and as the equations that are left to XLA.

Steps run in stages. XLA's equations run between those, each as soon as its operands exist, so a
new stage starts only where a step needs what XLA made from the last one's results.
"""

import collections
from typing import Any

from jax.extend import core

from jax_fused_bert._fusion import jaxprs
from jax_fused_bert._primitive import route
from jax_fused_bert._primitive.op import OPS
from jax_fused_bert._primitive.program import Buffer, Step
from jax_fused_bert._primitive.signature import SAVED


def as_step(equation: Any) -> Step | None:
    """The step of an op that runs our kernels, and whose buffers are its own arrays."""
    if (op := OPS.get(equation.primitive)) is None:
        return None
    call = op.custom_call([x.aval for x in equation.invars], **equation.params)
    if route.choose(call, op.xla, "cuda", is_fused=True).kind != "kernel":
        return None
    step = call.step()
    names = [*call.arguments, *step.outputs]
    arrays = dict(zip(names, [*equation.invars, *equation.outvars], strict=True))
    for buffers in (step.inputs, step.outputs):
        for name, x in buffers.items():
            own = arrays.get(name)
            if own is None or (x.end, x.dtype) != (jaxprs.nbytes(own), own.aval.dtype):
                return None
            buffers[name] = x._replace(base=own)
    return step


class Graph:
    """Takes a flat jaxpr's equations in order.

    Attributes:
      steps: The stage of each step, in order.
      equations: XLA's equations, each with the stage that it runs before.
      writers: For each array that steps write, those steps and their names for it.
      parameters: The arrays that a step reads whole, whatever its token count.
    """

    def __init__(self, jaxpr: core.Jaxpr):
        self.steps: dict[Step, int] = {}
        self.equations: list[tuple[int, Any]] = []
        self.writers: dict[Any, list[tuple[Step, str]]] = {}
        self.parameters: set[Any] = set()
        self._views: dict[Any, tuple[Any, int]] = {}
        self._ready: dict[Any, int] = collections.defaultdict(int)  # The first stage to see each.
        users = [jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns)]
        self._uses = collections.Counter(x for user in users for x in set(jaxprs.variables(user)))
        # The variables that are all of a written array, which nothing reads but their one user.
        self._unshared: set[Any] = set()

    def locate(self, variable: Any) -> tuple[Any, int]:
        """The array that a variable is a view of, and its offset in that."""
        return self._views.get(variable, (variable, 0))

    def located(self, buffer: Buffer) -> Buffer:
        """A new step's input, as a part of the array that it is a view of."""
        base, offset = self.locate(buffer.base)
        return buffer._replace(base=base, offset=offset)

    def sole_writers(self, variable: Any) -> list[tuple[Step, str]]:
        """What writes a variable, if its one user may have them write something else."""
        is_unshared = not isinstance(variable, core.Literal) and variable in self._unshared
        return self.writers[self.locate(variable)[0]] if is_unshared else []

    def is_known_before(self, base: Any, step: Step) -> bool:
        """Whether an array exists before a step's stage, so that its kernels may read it early."""
        return self._ready[base] <= self.steps[step]

    def is_known_at(self, base: Any, step: Step) -> bool:
        """Whether an array exists by the end of a step."""
        if base not in self.writers:
            return self.is_known_before(base, step)
        order = list(self.steps)
        return all(order.index(writer) <= order.index(step) for writer, _ in self.writers[base])

    def redirect(self, variable: Any, to: Any, offset: int = 0) -> None:
        """Has the sole writers of a variable write it to part of another, and in that dtype."""
        dtype = to.aval.dtype
        for step, name in self.sole_writers(variable):
            old = step.outputs[name]
            start = offset + old.offset // old.dtype.itemsize * dtype.itemsize
            step.outputs[name] = Buffer(to, start, dtype, old.shape)
            self._written(step, name)

    def add_equation(self, equation: Any) -> None:
        operands = jaxprs.variables(equation.invars)
        stage = max((self._ready[x] for x in operands), default=0)
        self.equations.append((stage, equation))
        self._ready |= dict.fromkeys(equation.outvars, stage)
        if (offsets := jaxprs.view_offsets(equation)) is not None:
            base, start = self.locate(operand := operands[0])
            for x, offset in zip(equation.outvars, offsets, strict=True):
                self._views[x] = base, start + offset
                is_whole = jaxprs.nbytes(x) == jaxprs.nbytes(operand)
                if is_whole and operand in self._unshared and self._uses[x] == 1:
                    self._unshared.add(x)

    def add_step(self, step: Step, activations: Any) -> None:
        stage = next(reversed(self.steps.values()), 0)
        for name, x in step.inputs.items():
            step.inputs[name] = self.located(x)
            base = step.inputs[name].base
            # A scalar, such as the one scale of an activation, is read early all the same.
            waits = (name in activations and len(x.shape) > 1) or name.startswith(("d_", SAVED))
            stage = max(stage, self._ready[base] - (waits and base in self.writers))
            if not waits:
                self.parameters.add(base)
        self.steps[step] = stage
        for name in step.outputs:
            self._written(step, name)

    def _written(self, step: Step, name: str) -> None:
        base = step.outputs[name].base
        self.writers.setdefault(base, []).append((step, name))
        self._ready[base] = self.steps[step] + 1
        if any(x.base is base for x in step.inputs.values()):  # It works in place.
            self._unshared.discard(base)
        elif self._uses[base] == 1:
            self._unshared.add(base)
