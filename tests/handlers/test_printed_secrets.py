"""Secrets in the shapes that programs print, and the ordinary text that looks like them."""

import json
import math
import subprocess
import sys

import pytest
from ignite.engine import Engine

from ignite_trackers import TrackerLogger, read_run, setup_tracking
from ignite_trackers.core.secrets import SecretMasker
from tests.handlers.test_secrets import SECRET, files_with_the_secret, logged
from tests.support.engines import our_warnings

# The secret stands between « and ».
SHAPES = r"""
Authorization: Basic «dXNlcjpwdw==»
> proxy-authorization: Digest «username="me", response="6629fae4"»
curl -H "Authorization: token «abcdefgh»" -H 'X-Api-Key: «abc»' host
send: b'GET / HTTP/1.1\r\nAuthorization: Basic «dXNlcjpwdw==»\r\nPRIVATE-TOKEN: «abc»\r\nHost: h'
Set-Cookie: «session=a1; theme=dark»
{'Authorization': «'Basic dXNlcjpwdw=='», 'Accept': '*/*'}
[(b'authorization', «b'Basic dXNlcjpwdw=='»), ('Accept', '*/*')]
Command '['hf', '--token', «'abcdefgh'», '--lr', '1']' returned non-zero exit status 1.
["run","--db-password",«"a b"»,"--api-key=«abc»"]
run --password «'a b'» --token «abcdefgh» -api_key «abc» --lr 1
    password = «"hunter"»
    password: str = «'it\'s'»  # why
    os.environ["HF_TOKEN"] = «"abc"»
    os.environ.setdefault("DB_PASSWORD", «"hunter"»)
    connect(user="me", password=«"a,b)"», port=1)
    requests.get(url, auth=«("me", "hunter")»)
    wandb.login(key=«"0a1b2c3d4e5f6a7b8c9d0a1b2c3d4e5f6a7b8c9d"»)
Namespace(lr=0.1, hub_token=«'abc'», api_keys=«['a', 'b']»)
Config(password=«hunter2», port=1)
{"name": "DB_PASSWORD", "value": «"hunter"»}, {"name": "LR", "value": "1"}
{'Key': 'api_key', 'Value': «'abc'»}
{"value": «"hunter"», "name": "DB_PASSWORD"}
ParameterKey=DBPassword,ParameterValue=«hunter»
- name: DB_PASSWORD⏎  value: «hunter»⏎- name: LR⏎  value: 1
args:⏎  - --token⏎  - «abcdefgh»⏎  - --lr
db:⏎  password: «correct horse battery» # old⏎  port: 1
client_secret: «|⏎    abc⏎    def»⏎lr: 1
"{\"password\": «\"hunter\"», \"lr\": 1}"
{"password":«123»,"lr":1}
HOME=/root⏎DB_PASSWORD=«p;a,s&s w0rd»⏎MY_TOKEN=«abcdefgh»⏎LR=1
declare -x AWS_SECRET_ACCESS_KEY=«"a/b+c"»
environ({'PWD': '/root', 'WANDB_API_KEY': «'abc'»})
aws_secret_access_key = «wJalr/K7MDENG+bPx»
  wandb_api_key ................ «abc»
| hf_token | «a1b2c3» |
<password>«a b»</password>
Using API key: «a1b2c3»
␛[36mtoken␛[0m=␛[35m«a1b2c3d4»␛[0m
machine h login me password «hunter»
curl -s -u me:«hunter» host
['docker', 'login', '-u', 'me', '-p', '«hunter»']
mysql -u root -p«hunter» db
wandb login «0a1b2c3d4e5f6a7b8c9d0a1b2c3d4e5f6a7b8c9d»
404 for url: 'https://example.invalid/x?X-Amz-Signature=«a1»&X-Amz-Security-Token=«a%2Bb1»&v=1'
GET /x?apikey=«abc»&v=1 HTTP/1.1
https://me-token:«abc»@example.invalid/x?token=«abcdef»&v=1
DB_PASSWORD=«abc(def»⏎PGPASSWORD=«{abc1»⏎AZURE_STORAGE_KEY=«a/b+c==»
{'Name': 'db_password', 'Type': 'SecureString', 'Value': «'hunter'»}
api_keys:«⏎  - abc⏎  - def»⏎lr: 1
    token = «"secretvalue"»
amqp://me:«p@ss»@example.invalid:5672/x
-----BEGIN RSA PRIVATE KEY-----⏎«MIIEow+/⏎AbC=»⏎-----END RSA PRIVATE KEY-----
'-----BEGIN PRIVATE KEY-----\n«MIIEow+/\nAbC=»\n-----END PRIVATE KEY-----\n'
got «eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.c2ln», «sk-ant-api03-…» and «ghp_…»
'a\n«hf_…»' «xoxb-…» «pypi-AgE…» «sk_live_…» «glpat-…»
"""

ORDINARY = r"""
tokens_per_second: 1200
max_tokens=512, tokenizer='gpt2', eos_token='</s>', pad_token="PAD", use_auth_token=True
    password = os.environ["X"]
    password = getpass.getpass("Password: ")
    api_key = args.api_key
    token = tokens[0]
    login(token=hf_token, password=password)
    if password == "": raise ValueError(f"password={password}")
def connect(password: str, token: Optional[str] = None, api_key=None):
KeyError: 'key'
val/secret: 1, loss_token=tensor(0.5), loss_secret=np.float32(0.5), cost per token: $0.01
Loading secrets: 100%|███| 5/5
{'auth': {'user': 'me'}, 'credentials': {}}
(key): Linear(in_features=768) (token): Embedding(10, 2)
KeyError: 'password'
KeyError: '0a1b2c3d4e5f6a7b8c9d0a1b'
{'key': 'reconstruction_l2_loss', 'monitor_key': 'ResNet50Top1ValidationAccuracy'}
{"name": "val/loss_per_token", "value": 0.5}
loss/token: 0.53, ms/token=12ms, loss_secret=1.5e-03, val/auth: nan, acc_password: 0.9
{'score': 0.4, 'token': 3000, 'token_str': 'paris'} token='hello' token: Ġthe
columns: ['token', 'label'], ('password', 'strength'), ["HF_TOKEN", "WANDB_API_KEY"]
usage: train.py [--token TOKEN] [--api-key API_KEY]
error: argument --token: expected one argument, and --password is required
['--use_auth_token', '--lr', '1']
InvalidToken: Signature has expired
cat: /etc/passwd: No such file or directory
Enter password: ⏎next line
export HF_TOKEN=$HF_TOKEN API_KEY=${KEY} PASSWORD=<yours>
PWD=/home/me⏎SSH_AUTH_SOCK=/tmp/a⏎TOKENIZERS_PARALLELISM=false
Bearer authentication failed
{"url":"http://example.invalid:80","by":"me@example.invalid"}
commit 0a1b2c3d4e5f6a7b8c9d0a1b2c3d4e5f6a7b8c9d in runs/sk-learn-baseline-with-a-rather-long-name
Epoch 1: 50%|█████     | 5/10 [00:01<00:01, 4.2it/s, loss=0.5, tokens=1.2e+6]
"""


def lines(table):
    return [
        line.replace("⏎", "\n").replace("␛", "\x1b").replace("…", "a1B2" * 9) for line in table.strip("\n").split("\n")
    ]


@pytest.mark.parametrize("shape", lines(SHAPES))
def test_the_secret_goes_and_the_rest_stays(shape):
    parts = shape.replace("»", "«").split("«")
    expected = "***".join(parts[::2])
    assert SecretMasker().text("".join(parts), "output") == expected
    assert SecretMasker().text(f"a\n{''.join(parts)}\nb\n", "output") == f"a\n{expected}\nb\n"
    assert SecretMasker().text(expected, "output") == expected


@pytest.mark.parametrize("line", lines(ORDINARY))
def test_ordinary_text_stays(line):
    assert SecretMasker().text(line, "output") == line


def test_the_users_choice_holds_in_text():
    masker = SecretMasker(mask="customer*", unmask="hub_token")
    assert masker.text("customer_id: 17, hub_token=a1b2c3", "output") == "customer_id: ***, hub_token=a1b2c3"


def test_a_long_secret_goes_whole():
    assert SecretMasker().text(f"api_key='{'a b' * 100_000}' lr=1", "output") == "api_key=*** lr=1"


def fail_with_a_source_line():
    raise ValueError("no connection") from dict(password="s3cr3tValue").get("cause")  # noqa: C408


def fail_in_a_command():
    subprocess.run([sys.executable, "-S", "-c", "raise SystemExit(1)", "--token", SECRET], check=True)


def fail_with_a_request():
    raise OSError(f"401\nAuthorization: Basic {SECRET}\n" + json.dumps({"name": "DB_PASSWORD", "value": SECRET}))


@pytest.mark.parametrize("fail", [fail_with_a_source_line, fail_in_a_command, fail_with_a_request])
def test_no_file_has_the_secret_of_an_error(tmp_path, fail):
    with our_warnings(), pytest.raises((ValueError, OSError, subprocess.SubprocessError)), TrackerLogger(tmp_path):
        fail()
    assert "***" in read_run(tmp_path).error["traceback"]
    assert files_with_the_secret(tmp_path) == []


def test_names_beside_their_values_in_a_config(tmp_path):
    def config(secret):
        return {
            "env": [{"name": "DB_PASSWORD", "value": secret("a")}, {"name": "LR", "value": "1"}],
            "tags": [{"Value": secret("b"), "Key": "api_key"}],
            "headers": [["Authorization", secret("Basic c1")], ["Accept", "*/*"]],
            "argv": ["--epochs", 3, "--token", secret("d")],
            "columns": ["password", "strength"],
            "best": {"key": "reconstruction_l2_loss", "value": 0.5},
        }

    assert logged(tmp_path, config(str)) == config(lambda _: "***")


@pytest.mark.parametrize("key", ["reconstruction_l2_loss", "loss_secret", "ResNet50Top1Accuracy_loss"])
def test_a_finding_keeps_the_name_of_its_metric(tmp_path, key):
    trainer = Engine(lambda engine, batch: {key: math.nan})
    with our_warnings(), setup_tracking(tmp_path, trainer, trackers=["jsonl"], config={"monitor_key": key}):
        trainer.run([0] * 3)
    (finding,) = read_run(tmp_path).findings
    assert finding["key"] == key
    assert key in finding["message"]
