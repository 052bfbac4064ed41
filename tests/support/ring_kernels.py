"""Build several kernels with rings as one artifact, since compiling is what takes time."""

import re
from dataclasses import replace

import numpy as np
from support.cuda_kernels import ptx_for

from tensorize import executors
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.steps import Place, Step
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.memory import aligned_bytes
from tensorize.targets.cuda.chips import CATALOG
from tensorize.targets.cuda.target import CudaTarget
from tensorize.tir.expressions import bytes_of, dtype_of

# With so few processors, even a small product gives each block several tiles.
SMALL = CudaTarget(CATALOG.find("sm_90")._replace(processors=3))


class Built:
    """Each case is a `Product`, and what to change in its default configuration."""

    def __init__(self, cases, target=SMALL):
        self.capability = target.architecture.capability
        self.cases, self.inputs, functions, steps, sizes = cases, [], {}, [], []
        for number, (product, choices) in enumerate(cases):
            kernel, space = product.kernel, target.space(product.kernel)
            config = space.normalise({**space.default, **choices})
            assert config and choices.items() <= config.items(), (product.label, choices, config)
            code, places = target.generate(kernel, config), []
            constants = dict(zip(kernel.parameters, product.inputs, strict=False))
            sizes.append(bytes_of(kernel.parameters[-1]))
            for argument in code.arguments:
                if argument == len(product.inputs):
                    places.append(Place("output", number, sizes[-1]))
                    continue
                if isinstance(argument, int):
                    array = product.inputs[argument].view(np.uint8)
                else:
                    argument.pack(constants, array := np.zeros(argument.nbytes, np.uint8))
                places.append(Place("input", len(self.inputs), array.nbytes))
                self.inputs.append(array)
            functions[f"k{number}"] = code.function
            steps.append(Step(f"k{number}", tuple(places), f"{product.label} {config}"))
        built = target.build(functions, steps, True)
        specs = (
            tuple(TensorSpec(str(at), (n,), "uint8") for at, n in enumerate(side))
            for side in ([x.nbytes for x in self.inputs], sizes)
        )
        plan = Plan(target.chip.name, "cuda", *specs, 0, tuple(steps), (), (), built.facts)
        self.artifact = Artifact(plan, aligned_bytes(0), built.files)
        listing = "".join(x.decode() for name, x in built.listings.items() if name.endswith(".s"))
        self.machine_code = dict(x.split(":", 1) for x in listing.split("\n.text.")[1:])

    def edited(self, pattern, replacement):
        """The artifact with its source changed, and its PTX made again."""
        files = dict(self.artifact.files)
        for name in [x for x in files if x.endswith(".cu")]:
            text, count = re.subn(pattern, replacement, files[name].decode())
            assert count, pattern
            files[name.replace(".cu", ".ptx")] = ptx_for(text, self.capability).encode()
        return replace(self.artifact, files=files)

    def assert_exact(self, artifact=None, emulate=True):
        artifact = artifact or self.artifact
        outputs = [np.full(spec.shape, 0xFF, np.uint8) for spec in artifact.plan.outputs]
        executor = executors.start(artifact, emulate=emulate)
        executor.run(self.inputs, outputs)
        for (product, _), step, raw in zip(self.cases, artifact.plan.steps, outputs, strict=True):
            result = raw.view(dtype_of(product.kernel.parameters[-1]))
            np.testing.assert_array_equal(result, product.expected, step.source)
        return executor

    def assert_at_full_speed(self, most_spilled=0):
        for number, (product, _) in enumerate(self.cases):
            text, facts = self.machine_code[f"k{number}"], self.artifact.plan.facts["kernels"]
            assert re.search(product.kernel.mapping.instruction.disassembly, text), product.label
            assert "UTMALDG" in text and facts[f"k{number}"]["spill_bytes"] <= most_spilled, (
                product.label
            )
            # Serialised code waits after every instruction, and not once for each slot.
            products, waits = (len(re.findall(x, text)) for x in (r"GMMA\.", r"GMMA\..*gsb0"))
            is_single = "'depth': 1" in self.artifact.plan.steps[number].source
            assert waits < products or is_single or self.capability > 90
