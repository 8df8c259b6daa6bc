import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
from support import QUICK, finish, start_mmclad, train_arguments, weights

from mmclad.errors import InputError
from mmclad.models.weights import locate


class Files(BaseHTTPRequestHandler):
    """Serves the server's `files`, with the headers of a Hugging Face hub."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        if content is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header('Content-Length', len(content) + ('cut' in self.path))
        self.send_header('ETag', hashlib.sha256(content).hexdigest())
        self.send_header('X-Repo-Commit', 'a' * 40)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b'')

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with ThreadingHTTPServer(('127.0.0.1', 0), Files) as server:
        server.files, server.requests, server.url = {}, [], f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_once_and_not_mixed_up_with_its_namesake(server):
    server.files = {'/a/model.pth': b'first', '/b/model.pth': b'second'}
    assert locate(f'{server.url}/a/model.pth', download=False) is None
    found = [locate(f'{server.url}/{folder}/model.pth').read_bytes() for folder in 'aba']
    assert found == [b'first', b'second', b'first']
    assert server.requests == ['/a/model.pth', '/b/model.pth']


@pytest.mark.parametrize('path', ['/cut.pth', '/absent.pth'])
def test_a_failed_download_leaves_nothing(server, tmp_path, path):
    server.files = {'/cut.pth': b'half'}
    with pytest.raises(InputError, match='doctor CONFIG --fetch'):
        locate(server.url + path)
    assert not [path for path in tmp_path.rglob('*') if path.is_file()]


def test_a_host_that_never_answers_is_given_up_quickly(server, monkeypatch):
    monkeypatch.setattr('mmclad.models.weights._PATIENCE_SECONDS', 0.1)
    monkeypatch.setattr(Files, 'do_GET', lambda handler: time.sleep(2))
    with pytest.raises(InputError, match='timed out'):
        locate(f'{server.url}/model.pth')


def test_model_zoo_names_find_torchs_own_cache(server, tmp_path):
    cached = tmp_path / 'torch/hub/checkpoints/resnet50-0676ba61.pth'
    cached.parent.mkdir(parents=True)
    cached.touch()
    assert locate('torchvision://resnet50', download=False) == cached


@pytest.mark.slow
def test_hub_weights_are_refused_offline_until_they_are_fetched(server, scenes, finished_run, tmp_path):
    server.files = {'/owner/tiny/resolve/main/model.safetensors': safetensors.torch.save(weights(finished_run))}
    hub = dict(HF_HOME=tmp_path / 'hf', HF_HUB_CACHE=tmp_path / 'hf', HF_ENDPOINT=server.url, HF_HUB_DISABLE_XET=1)
    option = ['--cfg-options', 'load_from=hf://owner/tiny', 'load_from_classes=[Car,b,c,d,e,f]']
    train = train_arguments(scenes, tmp_path / 'run', '--limit', 2, *option)

    offline = finish(start_mmclad(train, **hub, HF_HUB_OFFLINE=1))
    assert offline.returncode == 2
    assert 'hf://owner/tiny' in offline.stderr
    assert '--fetch' in offline.stderr
    assert server.requests == []

    fetched = finish(start_mmclad(['doctor', QUICK, '--fetch', *option], **hub, HF_HUB_OFFLINE=0))
    assert (fetched.returncode, 'hf://owner/tiny fits' in fetched.stdout) == (0, True), fetched.stdout
    assert finish(start_mmclad(train, **hub, HF_HUB_OFFLINE=1)).returncode == 0


def test_resume_and_test_need_no_weights(server, scenes, finished_run, tmp_path, mmclad):
    server.files = {'/model.pth': (finished_run / 'model.pth').read_bytes()}
    train = train_arguments(
        scenes, tmp_path / 'run', '--limit', 8, '--cfg-options', f'load_from={server.url}/model.pth'
    )
    assert mmclad(*train, PROBE_AT='step 0 0', PROBE_DO='SIGTERM').status == 143
    empty_cache = dict(TORCH_HOME=tmp_path / 'elsewhere')
    assert mmclad(*train, '--resume', **empty_cache).status == 0
    assert mmclad('test', tmp_path / 'run', **empty_cache).status == 0
    assert server.requests == ['/model.pth']
