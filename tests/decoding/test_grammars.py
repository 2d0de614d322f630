"""Random walks through grammars, checked by Python's `re` and by jsonschema."""

import copy
import gc
import json
import re
from contextlib import closing

import pytest
from tokenizers import normalizers

from shard.decoding import Grammar, GrammarKind, grammars
from shard.decoding.grammar_syntax import translate
from shard.errors import RequestError
from tests.decoding.walker import Walker, allows, schema

SLOW_TO_COMPILE = r"(?i)" + r"[\w\W]" * 20_000
STRING = r'"([^"\\\x00-\x1F\x7F-\x9F]|\\["\\]){0,4}"'


def regex(source):
    return Grammar(GrammarKind.REGEX, source)


def lark(source):
    return Grammar(GrammarKind.LARK, source)


def optional_properties(count):
    """An object as routers write it: one branch for each property that can be the last."""
    members = [rf'[ ]?"key{index}"[ ]?:[ ]?{STRING}' for index in range(count)]
    branches = [
        "".join(f"({member}[ ]?,)?" for member in members[:last]) + members[last]
        for last in range(count)
    ]
    return rf"\{{({'|'.join(branches)})?[ ]?\}}"


@pytest.fixture(scope="module")
def walker(tokenizer):
    with closing(Walker(tokenizer)) as walker:
        yield walker


@pytest.fixture(scope="module")
def bytewise(byte_level):
    with closing(Walker(byte_level)) as walker:
        yield walker


@pytest.mark.parametrize(
    "source",
    [
        r"((25[0-5]|2[0-4]\d|[01]?\d\d?)\.){3}(25[0-5]|2[0-4]\d|[01]?\d\d?)",
        r"^ (yes|no)$",
        r"(?i)a/b\\c\n🦜{2}.{1,3}?",
        r"</s>|<\|endoftext\|>",
        r"<s>[a-c]<\/s>\\",
        r'{"a": \d{,2}, "b": {x}[{,1}]\<y{ 1\>}\Z',
        pytest.param(optional_properties(30), id="optional properties"),
    ],
)
def test_text_matches_the_regex(walker, source):
    for seed in range(4):
        assert re.fullmatch(source, walker.walk(regex(source), seed), re.ASCII)


@pytest.mark.parametrize(
    "value",
    [
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "maxLength": 5},
                "age": {"type": "integer", "minimum": 3, "maximum": 120},
                "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
            },
            "required": ["name", "pets"],
            "additionalProperties": False,
            "$defs": {"pet": {"enum": ["cat", "🦜", None]}},
        },
        {
            "type": "object",
            "properties": {f"key{index}": {"type": "boolean"} for index in range(40)},
            "additionalProperties": False,
        },
        {"oneOf": [{"const": 1.5}, {"type": "string", "pattern": "^[a-c]{2}$"}]},
        {"type": "array", "items": {"const": "<s>é"}, "minItems": 2, "maxItems": 3},
    ],
)
def test_text_satisfies_the_schema(walker, value):
    jsonschema = pytest.importorskip("jsonschema")
    for seed in range(4):
        jsonschema.validate(json.loads(walker.walk(schema(value), seed)), value)


def test_any_object_is_a_schema(bytewise, byte_level):
    matcher = bytewise.compiler.submit(
        schema({"type": "object", "additionalProperties": True})
    ).result()
    for token in byte_level.encode('{"a": [1, {"b":null}]}', add_special_tokens=False):
        matcher.advance(token)
    eos = byte_level.eos_token_id
    for _ in range(3):  # as a request that ignores EOS would go on
        assert allows(bytewise.mask(matcher), eos)
        matcher.advance(eos)


def test_rusts_own_braces_keep_their_meaning(bytewise):
    assert bytewise.accepts(regex(r"\p{Greek}{ 2, 3 }\x{41}\\{2}"), "λβA\\\\")


def test_a_pattern_with_one_anchor_as_tgis_router_writes_it(bytewise):
    grammar = regex(r'("^[a-c]+"),("x+$"),("\$"),("[^"]")')
    assert bytewise.accepts(grammar, '"abc","xx","$","^"')


A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")
LORAX_TOOLS = {
    "$functions": {
        "add": {
            "description": "",
            "properties": {"_name": {"type": "string", "const": "add"}, "a": {"type": "integer"}},
            "required": ["_name", "a"],
        }
    },
    "properties": {"function": {"anyOf": [{"$ref": "#/$functions/add"}]}},
}


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        (
            LORAX_TOOLS,
            {"function": {"_name": "add", "a": 1}},
            ["add", {}, {"name": "add"}, {"function": "add"}, {"function": {"_name": "add"}}],
        ),
        ({"items": A}, [{"a": 1}], [7, [7], [{"a": 1, "b": 2}]]),
        ({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": A}}, {"a": 1}, [7, {"a": 1, "b": 2}]),
        (A | {"additionalProperties": True}, {"a": 1, "b": 2}, [7]),
        (A | {"required": ["a", "b"]}, {"a": 1, "b": 2}, [{"a": 1}]),
        (A | {"minProperties": 2}, {"a": 1, "b": 2}, [{"a": 1}]),
        ({"allOf": [A, B]}, {"a": 1, "b": 2}, [7, {"a": 1}]),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 2}, [{"a": 1}]),
        ({"properties": {"properties": {"const": A}}}, {"properties": A}, [{"properties": {}}]),
    ],
)
def test_listed_properties_mean_an_object_of_only_those(bytewise, value, good, bad):
    verdicts = [bytewise.accepts(schema(value), json.dumps(v)) for v in (good, *bad)]
    assert verdicts == [True] + [False] * len(bad)


def test_a_forbidden_token_is_an_error(bytewise, byte_level):
    with pytest.raises(RequestError, match="cannot go on"):
        bytewise.compiler.submit(regex("a")).result().advance(byte_level.convert_tokens_to_ids("b"))


def reference_chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {
        "allOf": [{"$ref": "#/$defs/d0"}, {"type": "null"}],
        "$defs": links | {f"d{length}": {}},
    }


def product_of_choices(count):
    choices = [[{"required": [f"{side}{i}"]} for side in "ab"] for i in range(count)]
    return {"type": "object", "allOf": [{"anyOf": pair} for pair in choices]}


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (regex("(ab"), "unclosed group"),
        (regex("a\\"), "lone backslash"),
        (regex("a(?=b)"), "look-around"),
        (regex(r"[^\s\S]"), "nothing can match"),
        (regex("a{1," + " " * 500_000 + "("), "unclosed group"),
        (lark("start: missing"), "missing"),
        (lark("start: <[99999]>"), "99999"),
        (lark('start: %json {"type": '), "Expecting"),
        (regex(r"(a)\1"), "backreferences"),
        (regex("(" * 5000 + ")" * 5000), "invalid regex"),
        (regex("a" * 2_100_000), "at most 2097152 characters"),
        (schema({"const": "a" * 600_000}), "at most 524288 characters"),
        (schema({"abc": "def"}), "no keyword"),
        (schema("{"), "Expecting"),
        (schema("[1]"), "not a JSON object"),
        (schema('{"items":' * 100 + "{}" + "}" * 100), "nested more than 64"),
        (schema("[" * 100_000), "nested more than 64"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "unique"),
        (schema({"$ref": "other.json"}), "other.json"),
        (schema(reference_chain(12_000)), "cannot be used"),
        (schema(product_of_choices(40)), "cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_briefly_and_the_next_is_served(bytewise, grammar, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        bytewise.compiler.submit(grammar).result()
    assert len(str(refusal.value)) < 500
    length = len(grammar.source) % 90 + 1
    assert bytewise.walk(regex(f"x{{{length}}}")) == "x" * length


@pytest.mark.timeout(120)  # quadratic time would be hours
@pytest.mark.parametrize(
    "unit", [" ", "{1", "{ ", "{,1", "[", "[\\", "\\p{", '"', '"\\', "/\\", "%json", "1"]
)
def test_no_text_makes_our_own_patterns_backtrack(unit):
    for kind in (GrammarKind.REGEX, GrammarKind.LARK):
        try:
            assert translate(Grammar(kind, "a{1," + unit * (200_000 // len(unit)) + "x"))
        except ValueError as error:
            assert "Expecting" in str(error)


@pytest.mark.parametrize("source", ["a{300000}", "((a{1000}){1000}){1000}", "(b|c)a{300000}"])
def test_a_long_run_is_never_spelled_out(bytewise, byte_level, source):
    matcher = bytewise.compiler.submit(regex(source)).result()
    for text in "ba"["b" not in source :]:
        matcher.advance(byte_level.convert_tokens_to_ids(text))
    assert allows(bytewise.mask(matcher), byte_level.convert_tokens_to_ids("a"))
    assert matcher.parser.compute_ff_tokens() == []


@pytest.mark.parametrize("text", ["10 k\u2126", "\u09df", "e\u0301"])
def test_a_literal_need_not_be_normalised_as_the_tokenizer_would(byte_level, text):
    tokenizer = copy.deepcopy(byte_level)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    with closing(Walker(tokenizer)) as walker:
        assert walker.walk(regex(f"{text}!")) == f"{text}!"
        assert json.loads(walker.walk(schema({"const": text}))) == text


def test_lark_names_added_tokens_and_reads_schemas_as_we_do(sentencepiece):
    source = f"""
        start: <unk> "%json" /%json/ call <[0]>  # %json
        call: %json {json.dumps({"properties": {"a": {"format": "path", "const": "/"}}})}
    """
    with closing(Walker(sentencepiece)) as walker:
        assert walker.accepts(lark(source), '<unk>%json%json{"a": "/"}<unk>')
        assert not walker.accepts(lark(source), '<unk>%json%json{"b": "/"}<unk>')


def test_a_batch_gets_each_matchers_own_mask_or_error(bytewise, byte_level):
    matchers = [bytewise.compiler.submit(regex(source)).result() for source in "xyzx"]
    with pytest.raises(RequestError):
        matchers[1].advance(byte_level.convert_tokens_to_ids("b"))
    matchers[2].timed = 1
    x, error, z, again = bytewise.compiler.masks(matchers)
    assert isinstance(error, RequestError) and (x == again).all()
    ids = byte_level.convert_tokens_to_ids(["x", "z"])
    assert [[allows(mask, token) for token in ids] for mask in (x, z)] == [[1, 0], [0, 1]]


def test_deferred_tokens_are_taken_in_order_and_a_forbidden_one_ends_its_own(bytewise, byte_level):
    matchers = [bytewise.compiler.submit(regex("abc")).result() for _ in range(5)]
    for matcher, text in zip(matchers, ["", "a", "ab", "b", "abc"], strict=True):
        for token in byte_level.convert_tokens_to_ids(list(text)):
            matcher.defer(token)
    ids = [*byte_level.convert_tokens_to_ids(list("abc")), byte_level.eos_token_id]
    for _ in range(2):
        *going, error, finished = bytewise.compiler.masks(matchers)
        assert "cannot go on" in str(error)
        allowed = [[token for token in ids if allows(mask, token)] for mask in (*going, finished)]
        assert allowed == [[token] for token in ids]
        matchers[-1].defer(byte_level.eos_token_id)


def test_a_grammar_whose_masks_stay_slow_ends_alone(bytewise, byte_level, monkeypatch):
    monkeypatch.setattr(grammars, "MASK_SECONDS", 0.002)
    monkeypatch.setattr(grammars, "MASK_OVERDRAFT", 0.05)
    sources = ["start: s\ns: s s | /[a-z ]/", "start: /a+/"]
    matchers = [bytewise.compiler.submit(lark(source)).result() for source in sources]
    for _ in range(1000):
        slow, quick = bytewise.compiler.masks(matchers)
        if isinstance(slow, RequestError):
            break
        for matcher in matchers:
            matcher.advance(byte_level.convert_tokens_to_ids("a"))
    assert "more than 2 ms for a token" in str(slow) and quick.any()


@pytest.mark.slow
def test_slow_grammars_wait_for_each_other_and_no_other_waits_for_them(byte_level, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_SECONDS", 2.0)
    with closing(Walker(byte_level)) as walker:
        slow = [walker.compiler.submit(regex(SLOW_TO_COMPILE + end)) for end in "abc"]
        assert walker.walk(regex("x")) == "x"
        assert not any(result.done() for result in slow)
        assert slow[2].cancel() and slow[1].cancel()
        with pytest.raises(RequestError, match="more than 2 s"):
            slow[0].result()


@pytest.mark.slow
def test_100_optional_properties_from_tgis_router_are_kept_while_in_use(bytewise):
    members = [rf'[ ]?"key{index}"[ ]?:[ ]?{STRING}' for index in range(100)]
    branches = [
        "".join(f"({member}[ ]?,)?" for member in members[:index])
        + members[index]
        + "".join(f"([ ]?,{member})?" for member in members[index + 1 :])
        for index in range(100)
    ]
    grammar = regex(rf"\{{({'|'.join(branches)})?[ ]?\}}")
    running = bytewise.compiler.submit(grammar).result()
    assert bytewise.accepts(grammar, '{"key3": "a", "key99": ""}')
    assert len(bytewise.compiler._slow_ones) == 1
    del running
    gc.collect()
    assert not bytewise.compiler._slow_ones


def test_only_verdicts_are_remembered_and_only_so_many(bytewise, monkeypatch):
    monkeypatch.setattr(grammars, "REMEMBERED_GRAMMARS", 100)
    for index in range(110):
        bytewise.compiler.submit(regex(f"n{index}")).result()
    assert list(bytewise.compiler._verdicts.values()) == [grammars.QUICK_SECONDS] * 100
