"""Which values are hidden, and that hiding one never makes two trials look the same."""

import json

import pytest

import raydp
from raydp.core import identity
from raydp.core.secrets import redacted
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import as_spec, load_job
from tests.support.helpers import TOY

TOKEN = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
ORDINARY = """token_mixer=attention token_mixer=Conv2dMultiHeadAttention sort_key=length forward_pass=fused
    max_tokens=auto tokenizer=bert-base-uncased pad_token=<pad> sentinel_token=<extra_id_0>
    start_token=BOS label_key=fine_label feature_key=layer4 obs_key=pixels key=image key_padding=causal pass_through=all
    passes=fuse token_pooling=mean tokenMixer=mlp keyword=cat author=me bypass=skip monkey=patch secretary=rule
    TOKEN_MIXER=pooling SORT_KEY=length TOKENIZERS_PARALLELISM=false num_token_types=auto
    cls_token_init=Normal forward_pass_mode=v2 feature_key=encoder.layers.11.block3 SSH_KEY_PATH=/a"""
CREDENTIALS = f"""HF_TOKEN=abc hf_token=abc token=abc api_key=abc apiKey=abc APIKEY=abc accessToken=abc password=abc
    PGPASSWORD=abc db_pass=letmein SMTP_PASS=letmein pwd=abc auth=me:abc Authorization=Bearer client_secret=abc
    AWS_ACCESS_KEY_ID=abc AWS_SECRET_ACCESS_KEY=abc AWS_SESSION_TOKEN=abc WANDB_API_KEY=abc openai_key=abc
    service_key=hunter2 SERVICE_KEY=abc slack_token=abc API_KEY_PROD=abc HF_TOKEN_READ=abc passphrase=abc
    token_for_hub={TOKEN} sort_key={TOKEN} login=hf_{TOKEN} AUTH_HEADER=abc auth_header=abc
    SLACK_TOKEN_PROD=xoxb-a slack_token_prod=xoxb-1-a REDIS_PASS_PROD=letmein redis_pass_prod=hunter2 TOKEN_PROD=A1
    DATA_KEY=123e4567-e89b-12d3-a456-426614174000"""


@pytest.mark.parametrize(("pairs", "hidden"), [(ORDINARY, False), (CREDENTIALS, True)], ids=["ordinary", "credentials"])
def test_what_is_hidden(pairs, hidden):
    for name, value in (pair.split("=") for pair in pairs.split()):
        shown = "***" if hidden else value
        assert redacted({"args": {name: value}}) == {"args": {name: shown}}
        assert redacted([value], f"args.{name}") == [shown], name


def test_nested_and_numeric_secrets():
    args = {"credentials": {"me": "abc"}, "password": 123456, "password_length": 6, "hub": {"token": "abc", "id": "x"}}
    shown = {"credentials": {"me": "***"}, "password": "***", "password_length": 6, "hub": {"token": "***", "id": "x"}}
    assert redacted(args) == shown


def test_overrides_are_shown_as_typed_but_for_their_secrets():
    ordinary = ["args.max_token=512", "args.token_mixer=a,b", "lr=1e-3"]
    secret = ["env={HF_TOKEN: w0rd, A: b}", "args.hub={password: w0rd}", "args.api_key=w0rd,w0rd2"]
    shown = load_job("lenet", [*ordinary, *secret]).shown_overrides()
    assert shown[:3] == ordinary and "w0rd" not in str(shown) and '"A": "b"' in shown[3]


def trials(**keys):
    job = resolve_job(as_spec(raydp.Job(workload=TOY, **keys)))
    return job, [identity.identify(each, job.spec.axes, job.source) for each in job.spec.grid]


@pytest.mark.parametrize(
    "axis",
    [
        {"args.api_key": ["w0rd-a", "w0rd-b"]},
        {"args.password": [1234567, 7654321]},
        {"env.HF_TOKEN": [f"w0rd{TOKEN}", f"w0rd{TOKEN[::-1]}"]},
        {"env": [{"HF_TOKEN": "w0rd-a"}, {"HF_TOKEN": "w0rd-b"}]},
        {"args": [{"a": "x" * 50, "password": each, "z": "x" * 50} for each in ("w0rd-a", "w0rd-b")]},
        {"args.url": ["pg://me:w0rd-a@host/db", "pg://me:w0rd-b@host/db"]},
        {"args.url": ["https://host/a?sig=w0rd-a", "https://host/a?sig=w0rd-b"]},
    ],
    ids=str,
)
def test_hidden_values_never_merge(axis):
    job, (one, other) = trials(sweep=axis)
    assert one.key != other.key and one.name != other.name
    keys = [identity.training_key, identity.speed_key, lambda settings: identity.configuration_key(settings, axis)]
    assert all(key(one.settings) != key(other.settings) for key in keys)
    assert "w0rd" not in repr((one, other, job.info())) + job.spec.resolved_yaml()
    ((name, values),) = axis.items()
    assert trials(sweep={name: values[::-1]})[1] == [other, one]


def test_a_trial_with_a_secret_is_the_same_from_any_home(tmp_path, monkeypatch):
    keys = {"args": {"password": "hunter2"}, "sweep": {"env.DB_URL": ["pg://me:hunter2@h", "pg://me:other@h"]}}
    here = trials(**keys)[1]
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path))
    assert trials(**keys)[1] == here


def test_only_a_fixed_credential_in_env_can_change_without_making_a_new_trial():
    def key(name, value, group="env"):
        return trials(sweep={"env.A": ["1"]}, **{group: {name: value}})[1][0].key

    assert key("HF_TOKEN", "a") == key("HF_TOKEN", "b")
    assert key("TOKEN_MIXER", "a") != key("TOKEN_MIXER", "b")
    assert key("password", "a", "args") != key("password", "b", "args")


@pytest.mark.parametrize(
    "keys",
    [
        {"env": {"HF_TOKEN": "***"}},
        {"sweep": {"args.api_key": ["a", "*** (3fa9c1)"]}},
        {"args": {"token_mixer": "*** (1)"}},
        {"args": {"url": "pg://me:***@host"}},
    ],
)
def test_the_stars_of_a_printed_command_are_not_taken_for_the_secret(keys):
    with pytest.raises(raydp.InputError, match="in place of a hidden value"):
        trials(**keys)


def test_the_order_of_arguments_changes_no_key():
    (one,), (other,) = (trials(args=json.loads(text))[1] for text in ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}'))
    for key in (identity.training_key, identity.speed_key, identity.data_key):
        assert key(one.settings) == key(other.settings)
