import json

import numpy as np
import pytest
from torch import nn

import policyport
from policyport.steps.normalizer_files import read_normalizer

STATISTICS = '{"mean": [1, 2.5], "std": [2, 0.5]}'


def normalized(path, obs):
    return read_normalizer(path, trust=False).original(np.array(obs, "f4")).tolist()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"mean": [1, 2], "std": [2, 1e-4]}, [4, 1e4]),
        ({"mean": [1, 2], "var": [4, 0]}, [4, 1e4]),
        ({"mean": [1, 2], "var": [1, 1], "epsilon": 3}, [4, 0.5]),
        ({"mean": [1, 2], "std": [2, 1e-4], "clip": 5}, [4, 5]),
        ({"mean": [[1, 2]], "std": 2, "count": 7}, [4, 0.5]),
        ({"mean": [1, 2], "var": [4, 0], "clipob": 10}, [4, 10]),
        ({"mean": 1, "std": 2, "eps": 1e-8, "clip_range": [-3, 3]}, [3, 1]),
    ],
)
def test_the_formula_in_both_formats(fields, expected, tmp_path):
    (tmp_path / "stats.json").write_text(json.dumps(fields))
    np.savez(tmp_path / "stats.npz", **fields)
    for name in ("stats.json", "stats.npz"):
        assert normalized(tmp_path / name, [9, 3]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "data",
    [
        STATISTICS.encode("utf-8-sig"),
        STATISTICS.encode("utf-16"),
        STATISTICS.replace(" ", "\r\n").encode(),
        b'{"Mean ": ["1", " 2.5"], "STD": ["2", "5e-1"], "clip": null}',
    ],
)
def test_json_as_people_save_it(data, tmp_path):
    (tmp_path / "mes données").write_bytes(data)
    assert normalized(tmp_path / "mes données", [5, 3]) == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mean": [1, 2]}', "needs `mean`, and `std` or `var`"),
        ('{"mean": [1, 2, 3], "std": [1, 1, 1]}', r"has shape \(3,\), but the observation is Box"),
        ('{"mean": [1], "std": [1]}', r"has shape \(1,\)"),
        ('{"mean": [1, 2], "std": [1]}', "mean has shape"),
        ('{"mean": [1, 2], "std": [1, 0]}', "std that is not above zero"),
        ('{"mean": [1, NaN], "std": [1, 1]}', "holds NaN"),
        ('{"mean": [1, 2], "var": [1, -1]}', "not below"),
        ('{"mean": ["1,5", 2], "std": [1, 1]}', "1,5"),
        ('{"mean": 1, "std": 2, "gain": 3}', "`gain`, whose part in the formula is not known"),
        ('{"mean": 1, "std": 0.5, "eps": 0.5}', "an epsilon beside `std`"),
        ('{"mean": 0, "var": 1, "count": 0.0001}', "has seen no observation"),
        ('{"mean": [1, 2], ', "not valid JSON"),
        ("[" * 200 + "]" * 200, "nested deeper than the limit"),
    ],
)
def test_wrong_statistics_are_refused(text, message, tmp_path):
    (tmp_path / "stats.json").write_text(text)
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(nn.Identity(), tmp_path / "out", obs_shape=(2,), normalizer=tmp_path / "stats.json")


def test_a_feature_of_almost_no_variance_loses_nothing_to_the_means_rounding(tmp_path):
    mean, var = np.array([1234.56789012, 0.0]), np.array([1e-9, 1.0])
    np.savez(tmp_path / "stats.npz", mean=mean, var=var)
    policyport.export(nn.Identity(), tmp_path / "out", obs_shape=(2,), normalizer=tmp_path / "stats.npz")
    obs = mean.astype("f4")
    np.testing.assert_allclose(
        policyport.load(tmp_path / "out").act(obs), (obs - mean) / np.sqrt(var + 1e-8), atol=1e-6
    )


def test_a_dict_observation_takes_statistics_by_key(tmp_path):
    class Sum(nn.Module):
        def forward(self, obs):
            return obs["a"] + obs["b"]

    (tmp_path / "stats.json").write_text(f'{{"a": {STATISTICS}}}')
    example = {"a": [0.0, 0.0], "b": [0.0, 0.0]}
    policyport.export(Sum(), tmp_path / "out", example=example, normalizer=tmp_path / "stats.json")
    assert policyport.load(tmp_path / "out").act({"a": [5, 3], "b": [10, 20]}).tolist() == [12, 21]
