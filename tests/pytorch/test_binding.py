"""How recurc._native converts values and keeps references."""

import os
import subprocess
import sys

import pytest
import torch
from library import ROOT
from recurc import _native

SPEC = ROOT / "examples" / "gated_retention.mlir"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: _native.Config().chunk(2**32 + 16), OverflowError, "out of range"),
        (lambda: _native.Config().chunk(16.0), TypeError, "float"),
        (lambda: _native.Config().chunk(), TypeError, "1 items"),
        (lambda: _native.Config().tf32("no"), TypeError, "True or False"),
        (lambda: _native.Config(chunk=16), TypeError, "no keyword"),
        (lambda: _native.Buffer((0, 0), -1), OverflowError, "out of range"),
        (lambda: _native.are_unchanged((1,), (), ()), TypeError, "a tuple of 3 items"),
        (lambda: _native.Kernel(), TypeError, "cannot create"),
        (lambda: _native.Spec.load(None), TypeError, "a string"),
        (lambda: _native.Spec.load("gla").outputs([], None), TypeError, "Config"),
        (lambda: _native.Spec.load("absent"), OSError, "cannot read the spec 'absent'"),
        (lambda: _native.Spec.parse("broken", "rec.func"), ValueError, "broken"),
    ],
)
def test_bad_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_spec_opens_from_text_from_bytes_and_from_a_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.mlir")
    path.write_bytes(SPEC.read_bytes())
    expected = _native.Spec.parse("retention", SPEC.read_text()).interface()
    assert "gated_retention" in expected
    assert _native.Spec.parse("retention", SPEC.read_bytes()).interface() == expected
    assert _native.Spec.load(str(path)).interface() == expected


def test_calls_leak_no_references():
    exchange = torch.Tensor.__dlpack_c_exchange_api__
    fingerprint = _native.Fingerprinter(exchange, torch.Tensor, torch.nn.Parameter)
    x, config = torch.ones(2), _native.Config()

    def counts():
        return [sys.getrefcount(each) for each in (x, config, _native.Config)]

    def use():
        assert list(map(id, fingerprint((x,), {"y": (x,)}, True)[1])) == [id(x)] * 2
        assert fingerprint((x, object()), {}, True) is None
        assert config.chunk(16) is config
        assert _native.are_unchanged((([x], 0, x),), ((x, "__class__", torch.Tensor),), ((x, 2),))
        assert not _native.are_unchanged((([x], 0, config),), (), ())
        _native.Config()

    use()
    before = counts()
    use()
    assert counts() == before


def test_a_daemon_thread_inside_a_call_lets_python_exit():
    """The thread returns from a call while the exiting interpreter waits for an object."""
    program = """if True:
        import threading, time
        from recurc import _native

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def work(load=_native.Spec.load):
            while True:
                load("gdn2")

        threading.Thread(target=work, daemon=True).start()
        time.sleep.__self__.kept = Slow()
        time.sleep(0.05)
    """
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
