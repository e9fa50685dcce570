"""The parts of Policy.java and SelfTest.java that depend on the signature."""

from __future__ import annotations

from policyport.deploy.packaging.android import java
from policyport.deploy.packaging.android.templates import render
from policyport.deploy.packaging.android.tensors import Field, fields, lines, new_struct, parameter_docs
from policyport.deploy.spaces import spaces_by_name
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role


def policy_parts(manifest: Manifest) -> dict[str, str]:
    signature, source = manifest.signature, manifest.source
    inputs, outputs = fields(signature.step_inputs), fields(signature.step_outputs)
    arguments = ", ".join(field.variable for field in inputs if not field.spec.noise)
    returned = outputs[0].java_type if len(outputs) == 1 else "Policy.Result"
    return {
        **acting_parts(inputs, outputs),
        "title": java.comment(f"A {source.framework} {source.algorithm} policy"),
        "inputs": new_struct(signature.step_inputs, spaces_by_name(manifest)),
        "state": new_struct(signature.having(Role.STATE)),
        "next_state": new_struct(signature.having(Role.NEXT_STATE)),
        "outputs": new_struct(signature.step_outputs),
        "recorded_arguments": ", ".join(field.get("recorded") for field in inputs),
        "act_call": f"{returned} action = policy.act({arguments});",
    }


def acting_parts(inputs: list[Field], outputs: list[Field]) -> dict[str, str]:
    """`act` and what goes with it, for a class that has the fields inputs, outputs and program."""
    without_noise = [field for field in inputs if not field.spec.noise]
    if without_noise == inputs:
        methods = [_act("Takes one step.", inputs, inputs, outputs)]
    else:
        methods = [
            _act("Takes one step, and draws the noise.", without_noise, inputs, outputs),
            _act("Takes one step on the given noise.", inputs, inputs, outputs),
            render("seed.java.part"),
        ]
    return {
        "result_class": _result_class(outputs) if len(outputs) > 1 else "",
        "act_methods": "".join(methods),
    }


def _result_class(outputs: list[Field]) -> str:
    members = (
        line for f in outputs for line in (f"/** {f.description} */", f"public final {f.declaration};")
    )
    copies = (f"this.{field.variable} = {field.get('outputs')};" for field in outputs)
    return render("result.java.part", members=lines(members), copies=lines(copies, " " * 12))


def _act(summary: str, given: list[Field], inputs: list[Field], outputs: list[Field]) -> str:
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
        returned=outputs[0].java_type if alone else "Result",
        parameters=", ".join(field.declaration for field in given),
        fill_inputs=lines(map(fill, inputs)),
        result=outputs[0].get("this.outputs") if alone else "new Result(this.outputs)",
    )
