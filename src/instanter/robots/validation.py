"""Checking a file's contents against a pydantic model, with an error that a person can act on."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from instanter.errors import CheckpointError

ModelT = TypeVar("ModelT", bound=BaseModel)


def validated(model: type[ModelT], data: Any, where: str) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = "; ".join(_explain(problem, model) for problem in error.errors())
        raise CheckpointError(f"{where}: {problems}") from None


def _explain(problem: Any, model: type[BaseModel]) -> str:
    key = ".".join(map(str, problem["loc"]))
    match problem["type"]:
        case "missing":
            return f"the key {key!r} is missing"
        case "extra_forbidden":
            known = f" (known: {', '.join(model.model_fields) or 'none'})" if len(problem["loc"]) == 1 else ""
            return f"the key {key!r} is unknown{known}"
        case "value_error":
            return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        case "model_type":
            return f"{key}: expected keys and values, found {problem['input']!r:.60}".removeprefix(": ")
        case _:
            return f"{key}: {problem['msg']}, found {problem['input']!r:.60}".removeprefix(": ")
