import json
import random
import re
import time

import pytest
from helpers.reciter import BYTES, Reciter

from nightrun.evals.answers.endings import AnswerText, Reasoning, question_label
from nightrun.evals.answers.final_answer import numbers_in
from nightrun.evals.answers.matching import asks_for_order, is_mathematical, mark
from nightrun.models.loading.sources import Source

WAYS = [
    "{}",
    "{}.",
    "The answer is {}",
    "So the answer is {}.",
    "The answer is: {}",
    "Answer: {}",
    "**Final answer:** {}",
    "**{}**",
    "The answer is **{}**.",
    "\\boxed{{{}}}",
    "The final answer is $\\boxed{{{}}}$. I hope it is correct.",
    "#### {}",
    "<answer>{}</answer>",
]
WAYS_OVER_LINES = [
    "The answer is:\n\n{}",
    "### Final Answer\n{}",
    "Therefore:\n\\[\n\\boxed{{{}}}\n\\]",
    "The answer is {}.\n\nTom has 3 cats and gets 4. How many has he? 3+4=7. The answer is 7.",
    "The answer is {}.\nQuestion: What is 3+4?\nThe answer is 7.",
    "The answer is 987.\n\nWait, that is too many.\n\nThe answer is {}.",
    "<think>\nThe answer is 987.\n\nI doubt it.\n</think>\n\n{}",
]
WAYS_FOR_NUMBERS = [
    "{}.00",
    "${}",
    "{} apples",
    "The answer is {} apples.",
    "So she has {} left.",
    "x = {}",
    "${}$",
    "The answer is {}!",
    "Final Answer: The final answer is ${}$. I hope it is correct.",
    "Thus, the answer is \\(\\boxed{{{}}}\\).",
    "\\boxed{{\\${}}}",
    "$\\boxed{{{} \\text{{ dollars}}}}$",
    "$${}$$",
    "**Answer: {}**",
    "Answer - {}",
    "A: {}",
    "The total is ${}.",
    "The answer is ${}.00.",
    "The answer is ({}).",
    "The answer is `{}`.",
    "The answer is USD {}.",
    "The answer is US${}.",
    "The answer is {}/day.",
    "The answer is {} km/h.",
    "{} is the answer.",
    "=> {}",
    "> {}",
    "####{}",
    "#### ${}",
    "Final answer:\n- **{}**",
    '{{"answer": {}}}',
    '```json\n{{\n  "final_answer": "{}",\n  "steps": 3\n}}\n```',
    "<final_answer>{}</final_answer>",
    "The answer is <b>{}</b>.",
    "Therefore, she makes \\( \\${} \\) every day.",
    "Therefore, it takes **{} bolts** in 3 days.",
    "Therefore, the total cost for 16 glasses is ${}.",
    "答案是{}。",
]

# Each answer, the texts that are right for it, and the texts that are wrong.
MATHEMATICS = [
    ("1", ["1.0", "+1", "one", "2/2"], ["100", "1.5", "1/2", "1,000", "1, 2 and 3", "-1", "1e3", "1 in 6", "1½"]),
    (
        "12",
        ["12 apples", "$12", "12 cm", "12cm^2", "twelve", "3*4 = 12", "about 12"],
        ["120", "1.2", "12x", "12 million", "12 or 13", "11, 12, 13", "11 or 12", "12 (or 13)", "12 13", "not 12"],
    ),
    (
        "12",
        ["\\text{12}", "12^\\circ", "\\$12.00", "12th", "\uff11\uff12"],
        ["12 and a half", "12-13", "3*4", "12\\pi", "12^2", "12:30", "12 hours 30 minutes", "2x = 12", "more than 12"],
    ),
    ("15", ["15.0"], ["1.5", "1,5", "1 5", "15k", "x = 3 or x = 15", "x=3, y=15"]),
    ("120", ["1.2e2", "1.2 \\times 10^2"], ["12", "12.0"]),
    ("1,200", ["1200", "$1,200", "1{,}200", "1,\\!200", "1 200", "$1,200.00", "1.2 thousand"], ["1.200", "200", "1"]),
    ("-5", ["\u22125", "-$5", "$-5", "-5.0", "negative 5", "- 5"], ["5", "--5", "2-7", "\\pm 5"]),
    ("5", ["5 kg"], ["-5", "\u22125", "-$5", "\u20135", "minus 5", "x < 5", "5i"]),
    ("5kg", ["5 kilograms", "5"], ["-5kg", "5 g"]),
    ("\\frac{1}{2}", ["1/2", "0.5", ".5", "\\frac12", "\\dfrac{1}{2}", "½", "2/4", "50%"], ["1", "2", "12", "-1/2"]),
    ("-\\frac{1}{2}", ["-0.5", "\\frac{-1}{2}", "\u2212\\tfrac 12"], ["\\frac{1}{2}", "-\\frac{2}{1}"]),
    ("\\frac{1}{3}", ["0.333333", "0.\\overline{3}"], ["0.33", "0.333334"]),
    ("0.1234567", ["0.12345670"], ["0.123457"]),
    ("11 \\frac{2}{3}", ["35/3", "11 2/3"], ["22/3"]),
    ("20\\%", ["20", "20 percent", "0.2"], ["0.2%", "2000"]),
    ("1000000000000000000001", ["1,000,000,000,000,000,000,001"], ["1e21"]),
    ("2^{2005}", ["2^2005", "2 \\cdot 4^{1002}"], ["2^{2005}+1"]),
    ("2\\sqrt{2}", ["\\sqrt8", "2√2", "2*sqrt(2)", "2\\sqrt{2} \\approx 2.83"], ["2", "2.83", "\\sqrt[3]{8}"]),
    ("99\\pi \\text{ square inches}", ["99π", "99 pi square inches"], ["99", "99\\pi \\text{ feet}"]),
    ("[1,2]", ["\\left[ 1, 2 \\right]", "1 \\le x \\le 2", "x \\in [1,2]"], ["(1,2)", "[1,2)", "[2,1]", "1, 2", "12"]),
    ("(12,102)", ["(12, 102)"], ["12102", "(102,12)"]),
    ("(-\\infty,0) \\cup (1,\\infty)", ["(1,∞) \u222a (-∞,0)"], ["(-\\infty,0] \\cup (1,\\infty)", "(1,\\infty)"]),
    ("-2, 3", ["3, -2", "x = 3 or x = -2", "\\{3,-2\\}"], ["3", "2, 3", "-2, 3, 4", "(-2,3)"]),
    ("3 \\pm \\sqrt{2}", ["3-\\sqrt2, 3+\\sqrt2"], ["3+\\sqrt{2}"]),
    ("x^2-1", ["(x-1)(x+1)", "-1 + x²", "x**2 - 1"], ["x^2+1", "y^2-1", "x^2"]),
    ("15x - 80", ["5(3x-16)"], ["-1200"]),
    ("\\frac 13", ["1/3"], ["13"]),
    ("3s^2", ["3 s^{2}"], ["3"]),
    ("7!", ["5040"], ["7"]),
    ("a+b", ["b + a"], ["b", "a-b", "ab"]),
    ("y = 2x+1", ["y - 1 = 2x", "1+2x"], ["y = 2x-1", "z = 2x+1"]),
    ("x > 2", ["2 < x", "(2,\\infty)"], ["x < 2", "x \\ge 2", "2"]),
    ("1+2i", ["2i+1"], ["1-2i", "3"]),
    ("2\\cos 15^\\circ", ["\\frac{\\sqrt6+\\sqrt2}{2}"], ["2\\cos 15"]),
    ("1202_3", ["1202_{3}", "1202"], ["1202_4"]),
    ("\\begin{pmatrix} 1/2 \\\\ -3 \\end{pmatrix}", ["(0.5, -3)"], ["\\begin{pmatrix} 1/2 \\\\ 3 \\end{pmatrix}"]),
    ("\\lfloor x \\rfloor - 1", ["\\lfloor x\\rfloor-1"], ["\\lfloor x \\rfloor + 1"]),
]
WORDS = [
    ("Paris", ["paris", "\\text{Paris}"], ["Parisian", "Paris or Rome", "Rome, Paris", "not Paris", ""]),
    ("C++", ["c++"], ["C", "C#"]),
    ("A", ["a", "(A)"], ["the", "A-", "A+", "A, B"]),
    ("B", ["b"], ["A, B", "-B"]),
    ("Vitamin A", ["vitamin a"], ["Vitamin"]),
    ("beatles", ["The  Beatles!"], []),
    ("St Louis", ["St. Louis"], []),
    ("USA", ["U.S.A."], []),
    ("O'Neill", ["O’Neill"], []),
    ("दिन", ["दिन।"], ["दान"]),
    ("東京", ["東京。"], []),
    ("12 Angry Men", ["12 angry men"], ["12"]),
    ("50 Cent", ["50 cent"], ["50"]),
    ("1890-1899", ["1890\u20131899"], ["1891-1900", "-9"]),
    ("1890s", ["the 1890's"], ["1890"]),
    ("B-52", ["b 52"], ["B-53"]),
    ("007", [], ["7"]),
]


def is_right(generated, answers, *, reasons, question=""):
    """Judge a text that the model has finished."""
    text = AnswerText(Reasoning.EXPECTED if reasons else Reasoning.NONE, numeric=is_mathematical(answers[0], reasons))
    text.add(generated)
    text.finish()
    return mark(text.text, answers, reasons=text.reasons, given=numbers_in(question)).right


@pytest.mark.parametrize(("answer", "right", "wrong"), MATHEMATICS + WORDS, ids=lambda each: str(each)[:12])
def test_an_answer_is_marked_the_same_in_each_way_of_giving_it(answer, right, wrong):
    texts = [(way, False) for way in WAYS] + [(f"We have 7 and 8.\n\n{way}", True) for way in WAYS + WAYS_OVER_LINES]
    mistakes = [
        way.format(given)
        for given in [answer, *right, *wrong]
        for way, reasons in texts
        if is_right(way.format(given), [answer], reasons=reasons) != (given not in wrong)
    ]
    assert mistakes == []


@pytest.mark.parametrize(
    ("generated", "answer", "right"),
    [
        ("Paris. It lies on the Seine.", "Paris", True),
        ("Paris. Or maybe Rome.", "Paris", False),
        ("Paris\nRome", "Paris", True),
        ("Rome\nParis", "Paris", False),
        ("12. There are 3 rows of 4.", "12", True),
        ("12. Or 13.", "12", False),
        ("There are 12 months.", "12", True),
        ("The answer is A = pi r2.", "A = pi r2", True),
        ("It is at 3:12.", "12", False),
        ("%", "%", True),
        ("", "", False),
    ],
)
def test_a_direct_answer_is_the_first_line_or_its_first_sentence(generated, answer, right):
    assert is_right(generated, ["something else", answer], reasons=False) == right


@pytest.mark.parametrize(
    ("generated", "final"),
    [
        ("3 and 4.\n\nThat is 7.\n\nThe answer is 7.", "7"),
        ("7. The answer is 70.", "70"),
        ("She has 7, and buys 2 more.\n\nSo she has 7+2=<<7+2=9>>9 eggs.", "9"),
        ("She makes **$9** in 7 days.", "9"),
        ("#### 1. Count\n\nThere are 7.\n\n#### 2. Add\n\n7+2 = 9", "9"),
        ("The answer is found by adding 7 and 2.\n\nThat makes 9.", "9"),
        ("Answer: 3 + 4 = 7 are left. She buys 2, and has 9.", "9"),
        ("First, \\boxed{7}.\n\nThen 2 more make \\boxed{9}.", "9"),
        ("The answer is 9. That is 2 more than 7.", "9"),
        ("The answer is 9. I hope the answer is right.", "9"),
        ("The answer is 7. No, I forgot two, so it is 9.", "9"),
        ("The answer is 9!", "9"),
        ("He scores 7 points + 2 points = 9 points in 70 minutes.", "9"),
        ("After she eats 2, 9 are left.", "9"),
        ("It is \\boxed{9}, or \\boxed{9.0}.", "9"),
        ("The answer is 9, because 7+2 is more than 8.", "9"),
        ("The answer is 9 (7 + 2).", "9"),
        ("The answer is 9, not 7.", "9"),
        ("The answer is 9 apples in 2 boxes.", "9"),
        ("9\n\nTom has 3 cats and gets 4. How many has he? The answer is 7.", "9"),
        ("She has 9.\n\nQ: And Tom?\nA: The answer is 7.", "9"),
        ("So it is $\\frac{9}{7}$ of them.", "9/7"),
        ("So we get\n$$\nx = 9\n$$", "9"),
        ("So it is -\\boxed{9}", "-9"),
        ("答案是9。", "9"),
        ("The answer is 9GB, because it is not 7 or 8.", "9"),
        ("70 minutes are in 1 lesson, and she has 630, so that is 630/70 = 9 lessons.", "9"),
        ("So he earns $7/day + $2/day = $9/day", "9"),
        ("The lace costs 1 m * $9/m = $9", "9"),
        ("He pays $7 because 7 < 9.", "7"),
        ("So each gets 18 000/2 = 9 000 cars.", None),
        ("So it is sqrt(9).", None),
        ("So it is x + 9.", None),
        ("The answer is 7? 8? 9?", None),
        ("We get 9, so the answer is unknown.", None),
        ("It is 7 or 9.", None),
        ("It could be 7, 8, 9", None),
        ("It is between 7 and 9.", None),
        ("Let me guess.\n7\n8\n9", None),
        ("\\boxed{7} or \\boxed{9}", None),
        ("\\boxed{7} or 9", None),
        ("The answer is 7. Or maybe 9.", None),
        ("The answer is 7 apples or 9 apples.", None),
        ("The answer is not 9.", None),
        ("<think>The answer is 9.", None),
    ],
)
def test_reasoning_has_at_most_one_final_answer(generated, final):
    answers = ["1", "2", "7", "8", "9", "70", "9/7", "-9"]
    assert [each for each in answers if is_right(generated, [each], reasons=True)] == ([final] if final else [])


@pytest.mark.parametrize(
    ("generated", "final"),
    [
        ("She earns $9 in 2 weeks.", "9"),
        ("Answer: She needs 9 cups to make 2 cakes and 7 buns.", "9"),
        ("She finishes 7 pages in 9 days.", "9"),
        ("She finishes 7 pages in 2 days.", "2"),
        ("Of the 9 eggs she eats some, and ends with 7.", "7"),
        ("She earns 9 - 2 = $7.00.\nSo she earns $7 in 2 weeks.", "7"),
        ("It takes 9 - 7 = 2.\nShe finishes 7 pages in 2 days.", "2"),
        ("There are 7 + 2 = 9 rooms, and 9 - 7 = 2.\nIt takes 2 hours to clean 9 rooms.", "2"),
        ("He has more after 2 weeks because 7 + 2 = 9", "9"),
        ("It is 9 in 2 weeks or in 7.", None),
    ],
)
def test_a_closing_sentence_may_repeat_the_questions_numbers_after_its_result(generated, final):
    right = [each for each in "279" if is_right(generated, [each], reasons=True, question="Two weeks, and 7 more?")]
    assert right == ([final] if final else [])


def test_text_that_reaches_the_limit_counts_only_if_it_had_answered():
    texts = ["So we have 12. And", "The answer is 12", "The answer is 12. And", "It is \\boxed{12}", "\\boxed{12"]
    assert [mark(text, ["12"], reasons=True, cut=True).right for text in texts] == [False, False, True, True, False]
    assert [mark(text, ["12"], reasons=False, cut=True).right for text in ("12", "12. It is")] == [False, True]


def test_the_order_of_a_list_counts_if_the_question_asks_for_one():
    questions = ["Sort 3, 1 and 2.", "Find all roots, in any order.", "Find all roots."]
    marks = [mark("3, 1, 2", ["1, 2, 3"], reasons=False, ordered=asks_for_order(each)).right for each in questions]
    assert marks == [False, True, True]


@pytest.mark.parametrize(
    ("reasoning", "kept", "dropped"),
    [
        (Reasoning.NONE, "It is 7.", "\nThe answer is 9."),
        (Reasoning.ALLOWED, "7", "\n8\n9"),
        (Reasoning.ALLOWED, "1. Add 3 and 4.\n\n2. That is 7", "\n\nFrage: Und 5 und 4?\n"),
        (Reasoning.EXPECTED, "3\n+4\n\nThe answer is 7.", "\n\nTom has 3 cats and gets 4 more. How many has he now?"),
    ],
)
def test_an_answer_ends_at_the_same_place_however_its_text_arrives(reasoning, kept, dropped):
    whole, label = f" \n{kept}{dropped}", question_label(["Frage: Was ist 1?", "Frage: Was ist 2?"])
    for size in (1, 3, 1000):
        text = AnswerText(reasoning, numeric=True, label=label)
        for start in range(0, len(whole), size):
            text.add(whole[start : start + size])
        assert (text.text, text.over) == (kept, True)


def test_no_text_is_run_and_none_takes_long(tmp_path):
    texts = [f"open('{tmp_path}/ran', 'w')", "9^9^9^9", "1e999999999", "99999999!", "1/0", "0^{-1}", "\\infty-\\infty"]
    texts += ["\\binom{10^9}{10^8}", "2^{19999}*" * 49 + "2", "\\sqrt{2^{9999}}", "1^{10^{99}}+1", "\\log 0"]
    parts = [
        "(",
        "{",
        "\\frac",
        "\\sqrt",
        "2^",
        "9",
        "1,",
        "1 ",
        "a ",
        "-",
        "$",
        "*",
        " ",
        "\\boxed{",
        "1+",
        "1=",
        "\\(",
    ]
    texts += [part * count + "?" for part in [*parts, "\\(", "the answer is ", "x_", "sin "] for count in (80, 1500)]
    draw = random.Random(0)
    pieces = [*parts, ")", "}", "]", "x", "0", ".", "\n", "%", "!", "<", "\\pm", "\\infty", "°", "|", "²", "٣", " m"]
    texts += ["".join(draw.choices(pieces, k=draw.randrange(1, 9))) for _ in range(200)]
    for text in texts:
        began = time.process_time()
        for reasons in (False, True):
            assert not is_right(text, ["4321"], reasons=reasons)
            assert not is_right(f"The answer is 5{text}", ["4321", "x+1", "Paris"], reasons=reasons)
            assert not is_right("4321", [text], reasons=reasons)
        assert time.process_time() - began < 2, text[:20]
    assert not (tmp_path / "ran").exists()


def rows_of(reference_data, name):
    return map(json.loads, (reference_data / "tasks" / name).read_text().splitlines())


def spoiled(number):
    return [-number or 1, number + 1, number * 10 or 10, int(f"1{abs(number)}")]


@pytest.mark.parametrize("every", [200, pytest.param(30, marks=pytest.mark.slow)])
def test_gsm8ks_own_answers_are_right_in_every_way_and_no_others(reference_data, every):
    for row in list(rows_of(reference_data, "gsm8k.jsonl"))[::every]:
        number, working = int(row["answer"].replace(",", "")), row["chain_of_thought"].replace("\n", "\n\n")
        for way in WAYS + WAYS_OVER_LINES + WAYS_FOR_NUMBERS:
            for given in [number, f"{number:,}", *spoiled(number)]:
                text = f"{working}\n\n{way.format(given)}"
                assert is_right(text, [row["answer"]], reasons=True) == (given not in spoiled(number)), text


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("sign", [1, -1])
def test_a_model_that_recites_gsm8k_scores_in_full_and_nothing_with_the_sign_flipped(reference_data, score, sign):
    rows, ways, texts = list(rows_of(reference_data, "gsm8k.jsonl")), WAYS + WAYS_OVER_LINES + WAYS_FOR_NUMBERS, []
    for place, row in enumerate(rows):
        answer = ways[place % len(ways)].format(f"{sign * int(row['answer'].replace(',', '')):,}")
        texts.append(f"{row['context'].rstrip()} {row['chain_of_thought']}\n{answer}")
    task = score(Source("model", Reciter(texts), BYTES), rows).summary["tasks"]["task"]
    assert (task["rows"], task["acc"]) == (1319, sign > 0)


def test_triviaqas_own_answers_and_aliases_are_right_and_no_others(reference_data):
    for row in rows_of(reference_data, "triviaqa_200.jsonl"):
        answers = [row["answer"], *row["aliases"]]
        for given in [*(way.format(row["answer"]) for way in WAYS), *answers]:
            assert is_right(f" {given}\nQuestion: And then?", answers, reasons=False), given
        wrong = [f"{row['answer']} or Zanzibar", f"not {row['answer']}", row["answer"] + "zz"]
        if re.fullmatch(r"\d+", row["answer"]):
            wrong += map(str, spoiled(int(row["answer"])))
        assert [given for given in wrong if is_right(given, answers, reasons=False)] == []
