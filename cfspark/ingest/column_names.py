"""Recognizes the role of a column by its name."""

import re
from collections.abc import Sequence

_TYPE_SUFFIX = re.compile(
    r"\s*[:(]\s*(token|float|double|str|string|text|(big)?int(eger|32|64)?|long|date|timestamp)\)?$",
    re.IGNORECASE,
)


def _build_id_pattern(nouns: str) -> str:
    return f"({nouns})(id|ids|idx|no|nr|number|code|key|uuid)?|id({nouns})"


def _build_chinese_id_pattern(nouns: str) -> str:
    return f"({nouns})(id|编号|編號|编码|編碼|代码|代碼|号|號)?"


_USER_NOUNS = "user|customer|cust|visitor|client|member|buyer|shopper|reviewer|reader"
_ITEM_NOUNS = "item|product|movie|film|book|article|sku|song|track|anime|game|business"
# A role's later patterns apply only if no column matches an earlier one.
_NAME_PATTERNS = {
    "user": (
        _build_id_pattern(_USER_NOUNS)
        + "|uid|"
        + _build_chinese_id_pattern("用户|用戶|会员|會員|客户|客戶|顾客|顧客|买家|買家"),
        _build_id_pattern(
            "account|person|profile|listener|viewer|player|critic|student|subscriber|session"
        )
        + "|(user|customer)name",
        "userpseudoid|fullvisitorid|distinctid|anonymousid|用户名|用戶名",
    ),
    "item": (
        _build_id_pattern(_ITEM_NOUNS)
        + "|iid|isbn(10|13)?|asin|stockcode|"
        + _build_chinese_id_pattern("商品|物品|产品|產品|电影|電影|图书|圖書|歌曲|视频|視頻"),
        _build_id_pattern(
            "artist|video|content|recipe|course|post|venue|place|offer|joke|show|album"
        )
        + "|ean|upc|(item|product|movie|book|artist|track)(name|title)|title",
        _build_id_pattern("goods|listing|location|poi|news|app") + "|parentasin|商品名[称稱]?",
    ),
    "rating": (
        "(book|movie|user|item|product|star|review)?ratings?|stars|评分|評分|打分|星级|星級",
        "score|overall|rate|分数|分數",
    ),
    "weight": (
        "weight|(order)?(quantity|qty)|plays|(play|listen)count|(购买|購買)?[数數]量|[权權]重",
        "count|clicks|views|units|(播放|点击|點擊)?次[数數]",
    ),
    "event": (
        "(event|action|behaviou?r|interaction)(type|name)?|(行[为為]|事件)([类類]型)?",
        "type|activity",
    ),
    "time": (
        "(event|invoice|order|purchase|transaction|rating|review|unix|unixreview)?"
        "(time|timestamp|date|datetime|ts)(utc|ms)?"
        "|(下[单單]|[订訂][单單]|购买|購買|评分|評分|行[为為]|事件|交易)?(时间|時間|日期)戳?",
        "(created|rated|ordered|purchased|occurred)(at|on|date|time)?|tdat|day|dt|when|epoch",
        "(create|creation|add|insert|pay|log|record|sent)(time|timestamp|date|datetime|ts|at)"
        "|gmtcreate|ctime|(创建|創建|支付)(时间|時間)",
    ),
    "step": ("order(number|num|index)|position|pos|step|seq|sequence(number)?|visitnumber",),
    "rank": ("rank|ranking|position|排名",),
    "score": ("score|prediction|relevance", "rating|weight"),
    "title": (
        "(item|product|movie|book|artist|user|customer)?(title|name)|(商品)?名[称稱]|[标標][题題]",
        "description|label",
    ),
    "category": (
        "genres?|(item|product)?categor(y|ies)(name|id|code)?|(商品)?([类類][别別目]|分[类類])",
        "department|section",
    ),
}
_RELATED_WORDS = {"user": _USER_NOUNS, "item": _ITEM_NOUNS}


def normalize_column_name(name: str) -> str:
    """`name` in lower case, without punctuation.

    >>> normalize_column_name("User_ID:token")
    'userid'
    """
    return re.sub(r"[\W_]", "", _TYPE_SUFFIX.sub("", name).casefold())


def get_prefix(name: str) -> str:
    """The table or struct that `name` is qualified by, or ""."""
    return name.rpartition(".")[0]


def match_column_names(role: str, columns: Sequence[str], tier_count: int = 3) -> list[str]:
    """The `columns` that match the first name pattern of `role` that has any match.

    A name that matches only without its prefix, as `orders.user_id` does, comes after one that
    matches the same pattern whole.
    """
    whole = {name: normalize_column_name(name) for name in columns}
    unprefixed = {name: normalize_column_name(name.rpartition(".")[2]) for name in columns}
    for pattern in _NAME_PATTERNS[role][:tier_count]:
        for normalized in (whole, unprefixed):
            if matches := [name for name in columns if re.fullmatch(pattern, normalized[name])]:
                return matches
    return []


def is_entity_table(name: str) -> bool:
    """Whether `name` is that of a table of users or of items, such as `dim_products`."""
    return bool(re.search(f"({_USER_NOUNS}|{_ITEM_NOUNS})s?$", normalize_column_name(name)))


def find_related_names(role: str, columns: Sequence[str]) -> list[str]:
    """The `columns` to propose for `role`: its matches, or else ids such as `ss_customer_sk`."""
    if role not in _NAME_PATTERNS:
        return []
    if (matches := match_column_names(role, columns)) or role not in _RELATED_WORDS:
        return matches
    pattern = f"({_RELATED_WORDS[role]})(id|no|sk|key|ref|code|hash|token)$"
    return [column for column in columns if re.search(pattern, normalize_column_name(column))]
