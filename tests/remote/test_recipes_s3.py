import json
import shutil
import socket
import subprocess
import sys
import traceback
import zipfile

import pytest

import lazydata as ld
from corpus import ids, take
from launch import environment
from lazydata.plan.sourcing import sourced, sourced_again
from lazydata.recipe import from_portable, portable
from lazydata.sources.base.files import shown
from seaweed import BUCKET, KEY, PUBLIC_BUCKET, SECRET, Seaweed, isolate_client
from servers import RawPeer, Served, in_process, status_of

pytestmark = pytest.mark.xdist_group("s3")

HIDDEN = "Zq7Hidden"
REMEDY = "AWS_ACCESS_KEY_ID.*profile"


@pytest.fixture(scope="module", autouse=True)
def _isolated():
    """A client that has lost its endpoint comes to a closed port of this module, and not to AWS."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        isolate_client(patch)
        closed.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def lines(first, count):
    return "".join(json.dumps({"id": id}) + "\n" for id in range(first, first + count)).encode()


@pytest.fixture(scope="module")
def s3(_isolated, tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is missing; put its `weed` on the PATH")
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        for bucket in BUCKET, PUBLIC_BUCKET:
            server.put("rows/a.jsonl", lines(1000, 300), bucket)
        yield server


@pytest.fixture
def write(tmp_path):
    (tmp_path / "local.jsonl").write_bytes(lines(0, 300))

    def write(text):
        (tmp_path / "recipe.yaml").write_text(text)
        return tmp_path / "recipe.yaml"

    return write


@pytest.fixture(params=["anonymous", "environment", "profile"])
def entry(request, s3, monkeypatch, tmp_path):
    """A recipe's source with the ids 1000 to 1299, for each way to get at them."""
    url = s3.options["endpoint_url"]
    if request.param == "anonymous":
        return f"{{path: s3://{PUBLIC_BUCKET}/rows, storage_options: {{anon: true, endpoint_url: {url}}}}}"
    if request.param == "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        options = f"anon: false, client_kwargs: {{endpoint_url: {url}, region_name: us-east-1}}"
    else:
        (tmp_path / "aws").write_text(f"[0123]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
        options = f"profile: 0123, endpoint_url: {url}, config_kwargs: {{s3: {{addressing_style: path}}}}"
    return f"{{path: s3://{BUCKET}/rows, storage_options: {{{options}}}}}"


def mixed(entry=None):
    return f"sources: {{local: {{path: local.jsonl}}{f', far: {entry}' if entry else ''}}}\nshuffle: 50"


def refusal(action, message):
    """Return all that a traceback tells of the error that `action` must raise."""
    with pytest.raises(ld.LazyDataError, match=message) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def assert_no_secret(told):
    assert KEY not in told and SECRET not in told and HIDDEN not in told


def remove_far_source(stream, without):
    with stream.batches(8, lanes=2, epochs=1) as loader:
        before, state = ids(take(loader, 15)), json.dumps(loader.state_dict())
        assert_no_secret(state + repr([stream, loader, loader.stats()]))
    assert max(before) >= 1000
    with without.batches(8, epochs=1) as loader:
        loader.load_state_dict(json.loads(state), allow=["sources"])
        assert sorted(ids(loader) + [id for id in before if id < 1000]) == list(range(300))


def test_a_recipe_reads_s3_and_the_source_can_be_removed(entry, write):
    stream = ld.load(write(mixed(entry)))
    assert sorted(ids(stream.batches(50, epochs=1))) == [*range(300), *range(1000, 1300)]
    remove_far_source(stream, ld.load(write(mixed())))


def test_a_source_with_keys_from_python_is_removed_with_those_of_the_environment(s3, write, tmp_path, monkeypatch):
    local = ld.source(tmp_path / "local.jsonl")
    stream = ld.mix({"local": local, "far": ld.source(f"s3://{BUCKET}/rows", storage_options=s3.options)}).shuffle(50)
    without = ld.mix({"local": local}).shuffle(50)
    assert_no_secret(refusal(lambda: remove_far_source(stream, without), "credentials in the environment"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    remove_far_source(stream, without)


@pytest.mark.slow
def test_a_server_reads_s3_tells_no_secret_and_goes_on_without_the_source(entry, write, tmp_path):
    recipe = write(mixed(entry))
    with Served(recipe, "--lanes=1", "--epochs=1", f"--ledger={recipe.with_suffix('.ledger')}") as server:
        with ld.connect(server.address, 8, acknowledge="manual") as peer:
            before = ids(take(peer, 15))
            peer.acknowledge()
        told = json.dumps([RawPeer(server.address).send("hello", b""), status_of(server.address)])
        server.stop()
    assert max(before) >= 1000 and "storage_options" not in told
    assert_no_secret(told + "".join(path.read_text("latin-1") for path in tmp_path.glob("recipe.l*")))
    with in_process(write(mixed()), lanes=1, epochs=1, allow=["sources"]) as address, ld.connect(address, 8) as peer:
        assert sorted(ids(peer) + [id for id in before if id < 1000]) == list(range(300))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["environment"], indirect=True)
def test_inspect_tells_no_secret(entry, write):
    command = [sys.executable, "-m", "lazydata", "inspect", str(write(mixed(entry)))]
    for secret, expected in (SECRET, "far"), (HIDDEN, "403"):
        env = environment(AWS_SECRET_ACCESS_KEY=secret)
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert expected in result.stdout + result.stderr and (result.returncode == 0) == (secret == SECRET)
        assert_no_secret(result.stdout + result.stderr)


@pytest.mark.parametrize("entry", ["anonymous"], indirect=True)
def test_anonymous_access_looks_for_no_credentials(entry, write, monkeypatch):
    asked = []
    monkeypatch.setattr("aiobotocore.session.AioSession.get_credentials", asked.append)
    assert len(ids(ld.load(write(mixed(entry))).batches(50, epochs=1))) == 600 and not asked


def test_a_chain_has_its_options_under_s3(s3, write, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", lines(1000, 300))
    url = s3.put("a.zip", (tmp_path / "a.zip").read_bytes(), PUBLIC_BUCKET)
    options = f"{{s3: {{anon: true, endpoint_url: {s3.options['endpoint_url']}}}}}"
    stream = ld.load(write(mixed(f"{{path: 'zip://*.jsonl::{url}', storage_options: {options}}}")))
    remove_far_source(stream, ld.load(write(mixed())))


@pytest.mark.parametrize(
    ("option", "message"),
    [("anon: true", "403.*credentials"), ("anon: false", "NoCredentials.*anon: true"), ("profile: x", "no such AWS")],
)
def test_missing_credentials_are_named(s3, write, option, message):
    entry = f"{{path: s3://{BUCKET}/rows, storage_options: {{{option}, endpoint_url: {s3.options['endpoint_url']}}}}}"
    refusal(lambda: take(ld.load(write(mixed(entry))).batches(1), 1), message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"storage_options: {{{name}: #}}", REMEDY) for name in ("key", "secret", "token", "password", "username")),
        ("storage_options: {client_kwargs: {aws_secret_access_key: #}}", REMEDY),
        ("storage_options: {s3: {secret: [#]}}", REMEDY),
        ("storage_options: {endpoint_url: 'http://me:a/#@127.0.0.1:1'}", REMEDY),
        ("storage_options: {client_kwargs: {endpoint_url: 'http://127.0.0.1:1?sig=#'}}", REMEDY),
        ("storage_options: {secret:#}", REMEDY),
        ("secret: #", REMEDY),
        ("token: {a: #}", "HF_TOKEN"),
        ("storage_options: {#}", "one of its keys is not an option"),
        ("storage_options: #", "must be a mapping"),
        ("storage_options: {anon: #}", "sources.a.storage_options: anon must be true or false"),
        ("storage_options: {endpoint_url: #}", "must be a URL"),
        ("storage_options: {endpoint: #}", "did you mean 'endpoint_url'"),
        ("storage_options: {region_name: #}", "client_kwargs"),
        ("storage_options: {client_kwargs: {verify: #}}", "'client_kwargs.verify' is not an option"),
        ("storage_options: &a {s3: *a}", "'s3.s3' is not an option|one of its keys"),
        ("anon: true", "out of place"),
        ("tokenizer: a", "unknown key .tokenizer"),
        ("max_tokens: 5", "unknown key .max_tokens"),
        ("storage_options: {client_kwargs: {aws_session_token: #}}", REMEDY),
        *(
            (f"storage_options: {{secret: {value} }}", r"(?s)not valid YAML.*line \d")
            for value in ("*#", "!#", "!#!a", "@#", "'#", '"\\#"', "a, secret: #", "!a'#")
        ),
        *((f"storage_options: {{secret: !!{tag} #}}", "its tag") for tag in ("int", "bool", "timestamp")),
    ],
)
def test_secrets_and_mistakes_are_refused_without_their_values(write, line, message):
    recipe = write(f"sources:\n  a:\n    path: s3://bucket/rows\n    {line.replace('#', HIDDEN)}\n")
    assert HIDDEN.lower() not in refusal(lambda: ld.load(recipe), message).lower()


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (f"s3://me:/a/{HIDDEN}@bucket/rows", "null", REMEDY),
        (f"https://me:{HIDDEN}@127.0.0.1:1/a.jsonl", "{anon: true}", "apply to s3://"),
        ("zip://*.jsonl::s3://bucket/a.zip", "{anon: true}", "go under s3"),
        ("s3://bucket/rows", "{s3: {anon: true}}", "no chain"),
    ],
)
def test_options_must_fit_the_path(write, path, options, message):
    recipe = write(f"sources: {{a: {{path: '{path}', storage_options: {options}}}}}")
    assert_no_secret(refusal(lambda: ld.load(recipe), message))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "org/name", "storage_options": {"endpoint_url": "http://127.0.0.1:1"}}, "has storage_options"),
        ({"path": "s3://bucket/rows", "storage_options": {"anon": True}}, "has storage_options.*--mode instances"),
        ({"path": "org/name", "storage_options": {"token": HIDDEN}}, REMEDY),
        ({"path": f"https://me:{HIDDEN}@127.0.0.1:1/a.jsonl"}, "only the Hub"),
        ({"path": [f"https://127.0.0.1:1/a.jsonl?sig={HIDDEN}"]}, "only the Hub"),
    ],
)
def test_a_recipe_for_peers_carries_no_storage_options(write, source, message):
    fields = {"sources": {"a": source}}
    assert_no_secret(refusal(lambda: portable(write(json.dumps(fields))), message))
    assert_no_secret(refusal(lambda: from_portable(fields), message))


def test_credentials_in_a_url_from_python_are_in_no_error(s3, caplog):
    host = s3.options["endpoint_url"].removeprefix("http://")
    signed = f"http://me:{HIDDEN}@{host}/{BUCKET}/a.jsonl?signature={HIDDEN}"
    for what, options in [
        (signed, {}),
        (f"http://me:a/{HIDDEN}@{host}/a.jsonl", {}),
        (f"{signed}\0", {}),
        (f"s3://{KEY}:a/{HIDDEN}@{BUCKET}/rows", {"storage_options": s3.options}),
        (f"s3://{BUCKET}/a.jsonl?X-Amz-Signature={HIDDEN}", {"storage_options": s3.options}),
        (f"s3://{BUCKET}/rows", {"storage_options": {"anon": True, "endpoint_url": f"http://me:{HIDDEN}@{host}"}}),
        (f"s3://{BUCKET}/rows", {"storage_options": s3.options, "data_files": signed}),
    ]:
        with pytest.raises(ld.LazyDataError) as caught:
            take(ld.source(what, patience=0, **options).batches(1), 1)
        assert_no_secret("".join(traceback.format_exception(caught.value)) + caplog.text)
    assert_no_secret(refusal(lambda: ld.load(signed), "cannot be read"))


def test_a_state_holds_and_is_trusted_with_only_harmless_options():
    client = {"aws_secret_access_key": HIDDEN, "region_name": "here"}
    options = {"key": HIDDEN, "anon": None, "client_kwargs": client, "s3_additional_kwargs": {"SSECustomerKey": HIDDEN}}
    arguments = sourced("s3://bucket/rows", storage_options=options).arguments
    assert arguments["storage_options"] == {"client_kwargs": {"region_name": "here"}}
    endpoint = {"endpoint_url": f"http://me:{HIDDEN}@127.0.0.1:1"}
    assert sourced("s3://bucket/rows", storage_options=endpoint).arguments is None
    assert_no_secret(refusal(lambda: sourced_again(arguments | {"storage_options": options}), "does not store"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://KEY:ab/cd+e@bucket/a@b.jsonl", "s3://bucket/a@b.jsonl"),
        ("s3://KEY:12/cd@bucket/a", "s3://bucket/a"),
        ("ftp://me:a/b@c@host:21/a", "ftp://host:21/a"),
        ("zip://*.csv::https://me:a/b@host/a.zip", "zip://*.csv::https://host/a.zip"),
        ("s3://bucket/a.jsonl?X-Amz-Date=1&X-Amz-Signature=abc", "s3://bucket/a.jsonl"),
        ("az://box/a.jsonl?sv=1&sig=abc", "az://box/a.jsonl"),
        ("https://host:8080/a@b", None),
        ("https://[2001:db8::1]/a@b", None),
        ("hf://datasets/org/name@main/a", None),
        ("s3://bucket/part-?/key=1/a@b", None),
        ("zip://*.csv::s3://bucket/a@b.zip", None),
    ],
)
def test_a_url_is_shown_and_stored_without_credentials(url, expected):
    assert shown(url) == (expected or url)
    assert (sourced(url).arguments is None) == bool(expected)
