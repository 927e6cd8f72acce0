"""Settings are stored by allow-list, and messages omit whatever is withheld."""

import pytest

from cfspark.common.redaction import redact_location, redact_secrets, redact_settings


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("jdbc:postgresql://h:5432/db?user=a&password=p@ss1", "jdbc:postgresql://h:5432/db?***"),
        ("jdbc:sqlserver://h;password=ab&tail", "jdbc:sqlserver://h;***"),
        ("jdbc:db2://h:50000/db:password=secret1;", "jdbc:db2://h:50000/db:***"),
        ("jdbc:mysql://ann:p@ss1@h/db", "jdbc:mysql://***@h/db"),
        ("jdbc:mysql://ann:12/ss1@h/db", "jdbc:mysql:***"),
        ("jdbc:mysql://ann:12?ss1@h/db", "jdbc:mysql:***"),
        ("jdbc:mysql://ann:p@ss1?a=b@h/db", "jdbc:mysql:***"),
        ("jdbc:mysql://(host=h,password=secret1)/db", "jdbc:mysql:***"),
        ("jdbc:oracle:thin:ann/secret1@h:1521/db", "jdbc:oracle:***"),
        ("jdbc:derby:memory:shop;password=secret1", "jdbc:derby:memory:shop;***"),
        ("s3a://KEY:sec/ret@bucket/log", "s3a://***"),
        ("https://h/log.csv?sv=1&sig=secret1", "https://h/log.csv?***"),
    ],
)
def test_url_is_reduced_to_scheme_host_port_and_path(location, expected):
    assert redact_location(location) == expected
    assert redact_location(expected) == expected


@pytest.mark.parametrize(
    "location",
    [
        "exports/key=1/2024-0?.csv",
        "file:///data/log.csv",
        "s3a://bucket/orders/date=*/{a,b}.csv",
        "s3a://bucket/R&D/a@b.csv",
        "abfss://container@account.dfs.core.windows.net/orders",
        "jdbc:postgresql://h1:5432,h2:5432/db",
        "jdbc:oracle:thin:@//h:1521/db",
    ],
)
def test_location_without_credentials_is_unchanged(location):
    assert redact_location(location) == location


def test_open_tables_store_only_allowed_keys_with_allowed_shapes():
    allowed = {"dbtable": "shop.orders", "fetchsize": 1000, "mergeSchema": True, "user": "reader"}
    withheld = {"pin": 1234, "query": "select 1", "driver": "a b", "numPartitions": "secret1"}
    spark = {"spark.driver.memory": "8g", "spark.executorEnv.PIN": "1234"}
    assert redact_settings({"items": {"options": allowed | withheld}, "spark": spark}) == {
        "items": {"options": allowed | dict.fromkeys(withheld, "***")},
        "spark": {"spark.driver.memory": "8g", "spark.executorEnv.PIN": "***"},
    }


def test_message_omits_parts_of_withheld_values():
    settings = {
        "input": {"options": {"url": "jdbc:x://h/db?user=a&password=p%40ss1", "retries": 2}},
        "spark": {"spark.a": '{"id": "secret1"}', "spark.b": "Bearer secret2"},
    }
    message = "user a, 2 rows: p@ss1, secret1, secret2, at https://h/x?sig=secret3."
    assert redact_secrets(message, settings) == "user a, 2 rows: ***, ***, ***, at https://h/x?***."


def test_glob_character_in_a_remote_path_is_not_a_query():
    assert redact_location("s3a://shop/2024-01-0?/*.csv") == "s3a://shop/2024-01-0?/*.csv"
    assert "abc" not in redact_location("s3a://shop/orders?token=abc")
