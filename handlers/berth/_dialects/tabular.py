"""A file of scikit-learn, XGBoost or LightGBM, answered as KServe's runtimes for them do."""

import csv
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from berth import Error, Request, Response
from berth._dialect import Dialect, Setup, Tensors, instances_of
from berth._values import CSV, JSON, NPY, as_npy, choose, from_npy

Predict = Callable[[Any], Any]


def read_model(path: Path) -> tuple[Predict, list[str] | None]:
    """Also gives the names of its columns, if it was trained with any."""
    if path.suffix in (".joblib", ".pkl", ".pickle"):
        import joblib

        return of_object(joblib.load(path))
    with path.open("rb") as file:
        is_lightgbm = file.read(4) == b"tree"
    if is_lightgbm:
        import lightgbm

        return of_object(lightgbm.Booster(model_file=str(path)))
    import xgboost

    return of_object(xgboost.Booster(model_file=str(path)))


def of_object(model: Any) -> tuple[Predict, list[str] | None]:
    if not hasattr(model, "predict"):
        raise Error(
            f"it holds a {type(model).__name__}, which has no predict; add a code/inference.py"
        )
    if type(model).__module__ == "xgboost.core":
        return of_xgboost(model)
    if type(model).__module__ == "lightgbm.basic":
        return of_lightgbm(model)
    wants_scores = os.environ.get("PREDICT_PROBA", "").lower() in ("true", "1", "yes")
    method = "predict_proba" if wants_scores and hasattr(model, "predict_proba") else "predict"
    known = getattr(model, "feature_names_in_", None)
    return getattr(model, method), None if known is None else list(known)


def with_categories(rows: Any, positions: list[int]) -> Any:
    """Each library turns a table's categories into the codes that it was trained with."""
    if not positions or not hasattr(rows, "columns"):
        return rows
    return rows.astype({rows.columns[position]: "category" for position in positions})


def of_xgboost(model: Any) -> tuple[Predict, list[str] | None]:
    import xgboost

    positions = [index for index, kind in enumerate(model.feature_types or ()) if kind == "c"]
    # Files from before XGBoost 3.1 hold no categories, so their callers send the codes.
    if positions and model.get_categories().empty():
        positions = []

    def predict(rows: Any) -> Any:
        names = None if hasattr(rows, "columns") else model.feature_names
        table = with_categories(rows, positions)
        matrix = xgboost.DMatrix(table, feature_names=names, enable_categorical=True)
        if matrix.num_col() != model.num_features():
            raise ValueError(f"a row has {model.num_features()} values, not {matrix.num_col()}")
        return model.predict(matrix)

    return predict, model.feature_names


def of_lightgbm(model: Any) -> tuple[Predict, list[str] | None]:
    names = model.feature_name()
    positions = model.params.get("categorical_feature") or model.params.get("categorical_column")
    positions = list(positions or ()) if model.pandas_categorical else []
    return (
        lambda rows: model.predict(with_categories(rows, positions)),
        None if names[0] == "Column_0" else names,
    )


class Tabular(Dialect):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model, self.columns = read_model(Path(setup.entry))

    def run(self, read: Callable[[], Any]) -> Any:
        try:
            return numpy.asarray(self.model(self.in_order(read())))
        except Exception as error:
            is_usual = isinstance(error, ValueError | TypeError | KeyError | IndexError)
            if not is_usual and type(error).__name__ not in ("LightGBMError", "XGBoostError"):
                raise
            raise Error(f"the model cannot read this input: {error}") from None

    def in_order(self, rows: Any) -> Any:
        """Named columns are matched by name, and bare ones get the model's names."""
        if self.columns is None:
            return rows
        import pandas

        if isinstance(rows, pandas.DataFrame):
            return rows[self.columns]
        return pandas.DataFrame(rows, columns=self.columns).infer_objects()

    def predict(self, request: Request) -> Any:
        return self.run(lambda: table_of(instances_of(request))).tolist()

    def infer(self, request: Request, inputs: Tensors, parameters: dict[str, Any]) -> Tensors:
        def read() -> Any:
            columns = {
                name: [each.decode() for each in value] if isinstance(value, list) else value
                for name, value in inputs
            }
            if len(columns) == 1 and parameters.get("content_type") != "pd":
                return columns.popitem()[1]
            import pandas

            return pandas.DataFrame({name: numpy.ravel(each) for name, each in columns.items()})

        return [("output-0", self.run(read))]

    def answer_all(self, requests: list[Request]) -> list[Any]:
        outcomes: list[Any] = []
        for request in requests:
            try:
                outcomes.append(self.answer(request))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def answer(self, request: Request) -> Response:
        accept = request.headers.get("accept", "*/*")
        offered = sorted([JSON, CSV, NPY], key=lambda kind: kind != self.setup.default_accept)
        kind = choose(accept, offered)
        answers = self.run(lambda: rows_in(request, self.setup.csv_header, self.columns))
        if kind == NPY:
            return Response(
                as_npy(answers.astype(str) if answers.dtype == object else answers), NPY
            )
        if kind == JSON:
            return Response(answers.tolist()[0] if request.is_record else answers.tolist(), JSON)
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
            answers.reshape(len(answers), -1)
        )
        return Response(text.getvalue(), CSV)


def table_of(instances: list[Any]) -> Any:
    """A dict is one row, or holds columns of several."""
    first = instances[0]
    if isinstance(first, str):
        return instances
    if not isinstance(first[0] if isinstance(first, list) and first else first, dict):
        has_text = any(isinstance(cell, str) for cell in (first if isinstance(first, list) else ()))
        return numpy.array(instances, object if has_text else float)
    import pandas

    def frame(instance: Any) -> Any:
        is_row = isinstance(instance, dict) and all(
            map(numpy.isscalar, filter(None, instance.values()))
        )
        return pandas.DataFrame([instance] if is_row else instance)

    return pandas.concat(map(frame, instances))


def read_csv(request: Request, declared: list[str] | None, known: list[str] | None) -> Any:
    import pandas

    text = request.text()
    unquoted = "".join(text.partition("\n")[0].split('"')[::2])
    # A category may hold a semicolon, but then the cells have commas between them.
    has_cells = re.search(r"\D,|,\D", unquoted) or (known is not None and len(known) == 1)
    delimiter = next((each for each in ";\t" if each in unquoted and not has_cells), ",")
    decimal = "," if delimiter != "," and re.search(r"\d,\d", text) else "."
    first = [cell.strip() for cell in next(csv.reader(io.StringIO(text), delimiter=delimiter), [])]
    is_marked = "header=present" in request.headers.get("content-type", "")
    has_header = is_marked or first == declared or (known is not None and set(known) <= set(first))
    table = pandas.read_csv(
        io.StringIO(text),
        sep=delimiter,
        decimal=decimal,
        header=None,
        skiprows=int(has_header),
        skip_blank_lines=False,
    )
    names = first if has_header else declared
    return table.set_axis(names, axis="columns") if names and known else table.to_numpy()


def rows_in(request: Request, declared: list[str] | None, known: list[str] | None) -> Any:
    """`declared` is the header that CSV bodies have, and `known` has the model's columns."""
    if request.content_type == NPY:
        return numpy.atleast_2d(from_npy(request.body))
    if request.content_type == CSV:
        return read_csv(request, declared, known)
    if "libsvm" in request.content_type:
        raise Error("a tabular model takes CSV, JSON or npy", 415)
    body = request.json()
    if isinstance(body, dict) and {"instances", "inputs"} & set(body):
        return table_of(instances_of(request))
    is_row = not isinstance(body, list) or not body or isinstance(body[0], int | float | None)
    return table_of([body] if is_row or request.is_record else body)


load = Tabular
