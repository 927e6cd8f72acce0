"""Every command on a file system that only Hadoop knows: a viewfs mount of a local directory."""

import json

import pytest

from tests.command import BASE, ITEM_CF, get_served_run, read_lists, run_cli, write_csv
from tests.support import override_conf


@pytest.fixture
def mount_uri(spark, tmp_path):
    # Hadoop caches a file system by its authority.
    name = f"mount{abs(hash(tmp_path))}"
    with override_conf(spark, {f"fs.viewfs.mounttable.{name}.link./mount": f"file:{tmp_path}"}):
        yield f"viewfs://{name}/mount"


def test_commands_need_only_sparks_settings(spark, tmp_path, mount_uri):
    (tmp_path / "é b").mkdir()
    write_csv(tmp_path / "é b/log 1.csv", BASE)
    write_csv(tmp_path / "é b/log 2.csv", "u9,Z")
    output = f"{mount_uri}/out [é]"
    run_cli("run", "--input", f"{mount_uri}/é b/log [0-1].*", "--output", output, sets=ITEM_CF)
    first_run = get_served_run(tmp_path / "out [é]")
    assert sorted(read_lists(first_run, "item_cf")) == ["u1", "u2", "u3", "u4", "u5"]
    run_cli("refresh", "--output", output)
    assert get_served_run(tmp_path / "out [é]") != first_run
    run_cli("rollback", output)
    shown = json.loads(run_cli("show", output, "--user", "u1", "--json").out)
    assert shown["run"] == first_run.name
    assert [row["item_id"] for row in shown["lists"]["item_cf"]] == ["C", "D"]
    run_cli("prune", output, "--keep", "1")
    assert list((tmp_path / "out [é]/runs").iterdir()) == [first_run]


def test_a_scheme_with_no_jars_is_named(spark, tmp_path):
    message = run_cli("runs", "other://host/out", sets=["spark.hadoop.fs.other.key=1"], code=2).err
    assert 'Spark has no file system for "other"' in message
