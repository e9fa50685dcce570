"""The parts of Policy.java and SelfTest.java that depend on the signature."""

from __future__ import annotations

from policyport.deploy.packaging.android import java
from policyport.deploy.packaging.android.templates import render
from policyport.deploy.packaging.android.tensors import Field, fields, lines, new_struct, parameter_docs
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.spec.spaces import leaves


def policy_parts(manifest: Manifest) -> dict[str, str]:
    signature, source = manifest.signature, manifest.source
    inputs, outputs = fields(signature.step_inputs), fields(signature.step_outputs)
    observation = (spec.name for spec in signature.having(Role.OBSERVATION))
    spaces = dict(zip(observation, leaves(manifest.observation_space).values(), strict=True))
    forms = [(inputs, "Takes one step.")]
    if signature.having(Role.NOISE):
        drawn = [field for field in inputs if not field.spec.noise]
        forms = [
            (drawn, "Takes one step, and draws the noise."),
            (inputs, "Takes one step on the given noise."),
        ]
    arguments = ", ".join(field.variable for field in forms[0][0])
    return {
        "title": java.comment(f"A {source.framework} {source.algorithm} policy"),
        "inputs": new_struct(signature.step_inputs, spaces),
        "state": new_struct(signature.having(Role.STATE)),
        "next_state": new_struct(signature.having(Role.NEXT_STATE)),
        "outputs": new_struct(signature.step_outputs),
        "result_class": result_class(outputs) if len(outputs) > 1 else "",
        "act_methods": "".join(_act(given, summary, inputs, outputs) for given, summary in forms),
        "seed_method": render("seed.java.part") if len(forms) > 1 else "",
        "recorded_arguments": ", ".join(field.get("recorded") for field in inputs),
        "act_call": f"{_returned(outputs)} action = policy.act({arguments});",
    }


def result_class(outputs: list[Field]) -> str:
    members = (
        line for f in outputs for line in (f"/** {f.description} */", f"public final {f.declaration};")
    )
    copies = (f"this.{field.variable} = {field.get('outputs')};" for field in outputs)
    return render("result.java.part", members=lines(members), copies=lines(copies, " " * 12))


def _returned(outputs: list[Field]) -> str:
    return outputs[0].java_type if len(outputs) == 1 else "Policy.Result"


def _act(given: list[Field], summary: str, inputs: list[Field], outputs: list[Field]) -> str:
    def fill(field: Field) -> str:
        if field in given:
            return field.put("this.inputs")
        return f"this.inputs.tensor({field.index}).draw{field.spec.noise.title()}(this.random);"

    alone = len(outputs) == 1
    return render(
        "act.java.part",
        summary=summary,
        parameter_docs=parameter_docs(given),
        returned_doc=outputs[0].description if alone else "every output of the step",
        returned=_returned(outputs).removeprefix("Policy."),
        parameters=", ".join(field.declaration for field in given),
        fill_inputs=lines(map(fill, inputs)),
        result=outputs[0].get("this.outputs") if alone else "new Result(this.outputs)",
    )
