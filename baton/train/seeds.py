"""The first words of the prompts that a model writes for itself."""

from random import Random
from typing import NamedTuple


class Genre(NamedTuple):
    share: int
    tokens: int  # the most that the model adds
    openers: list[str]
    topics: list[str]


def _items(text: str) -> list[str]:
    return [" ".join(item.split()).replace("¶", "\n") for item in text.split("|")]


_DAILY_LIFE = _items("""
    a job interview | moving house | saving money | a first marathon | sleeping badly | a noisy neighbour | gardening |
    baking bread | a weekend trip | learning Spanish | a new puppy | exam stress | buying a used car | a wedding |
    working from home | a birthday party | healthy eating | playing the guitar | public speaking | making friends |
    a small business | camping | photography | a late delivery | raising children | changing careers | chess |
    cooking dinner | a team meeting | time management | travelling in Japan | a broken laptop | renting a flat |
    going to the gym | reading more books | a school project | volunteering | a visit to Italy | a morning routine |
    online privacy | social media | a marketing campaign | a difficult customer | coffee | films | football | painting |
    meditation | a holiday by the sea | starting university | a pay rise | cats | video games | cycling to work
""")
_KNOWLEDGE = _items("""
    volcanoes | the Roman Empire | photosynthesis | black holes | inflation | vaccines | the French Revolution | DNA |
    climate change | electricity | democracy | the human brain | ancient Egypt | evolution | the internet | gravity |
    the Second World War | renewable energy | machine learning | the stock market | ocean currents | Shakespeare |
    jazz | the immune system | the solar system | quantum physics | the Cold War | bees | earthquakes |
    chemical reactions | the Renaissance | world religions | ethics | the water cycle | international trade |
    antibiotics | rainforests | the Industrial Revolution | memory | languages | aeroplanes | the law | dinosaurs |
    African history | nutrition | the Moon | cryptography | architecture | whales | the United States | China | India |
    taxes | the heart | weather | atoms | Greek myths | psychology | farming | batteries | rivers and mountains |
    capital cities | famous inventors
""")
_FICTION = _items("""
    a lighthouse keeper | a lost robot | the first snow | an old map | a dragon | two sisters | a night train |
    the sea | a detective | a city on Mars | autumn | a talking fox | friendship | a haunted library |
    a time traveller | a storm | a young wizard | a village baker | love | a long journey | a soldier coming home |
    a secret garden | the stars
""")
_PROGRAMMING = _items("""
    a list of integers | a string | a dictionary | a binary tree | a linked list | a CSV file | a JSON object |
    a matrix | a sorted array | a graph | prime numbers | a stack | a queue | dates | a text file | a URL |
    email addresses | words | a bank account | a shopping cart | an HTTP request | a database table | two lists |
    a sentence | the Fibonacci numbers | duplicates | a palindrome | recursion | a regular expression | a cache |
    passwords | temperatures | student grades | binary search | sorting | a directory | random numbers | threads |
    exceptions | a hash table | factorials | vowels | a web page | a pandas DataFrame | intervals | user input |
    a class hierarchy | unit tests | a REST API | anagrams
""")
_QUANTITIES = _items("""
    apples | marbles | books | tickets | cookies | pencils | coins | eggs | chairs | stamps | bottles | shirts | cows |
    boxes | oranges | stickers | plants | pizzas | cards | toys | litres of water | metres of rope | cakes | balloons
""")
_MATHEMATICS = _items("""
    a triangle | a circle | a rectangle | fractions | percentages | a quadratic equation | probability | prime numbers |
    an arithmetic sequence | a derivative | an integral | two dice | compound interest | a linear equation | averages |
    ratios | a cylinder | a polynomial | logarithms | the greatest common divisor | speed and distance | a matrix
""")
_NAMES = _items(
    "Maya | Tom | Priya | Luis | Sarah | John | Chen | Amara | Emma | Omar | Lily | Ben | A farmer | A shop"
)
_LANGUAGES = ["Python"] * 9 + _items("JavaScript | JavaScript | Java | C++ | C | Go | Rust | TypeScript")

_GENRES = [
    Genre(18, 40, _items("""
        I need some advice about {topic}. | Can you give me tips on {topic}? I | Hi! I have a question about {topic}: |
        What is the best way to | How can I | Help me make a plan for {topic}. | I'm worried about {topic} because |
        Give me {few} ideas for {topic} | My friend asked me about {topic}. What | What should I | Suggest |
        List {few} | When it comes to {topic}, how do I | What are the pros and cons of | Could you recommend |
        I'm planning
    """), _DAILY_LIFE),
    Genre(20, 32, _items("""
        Explain {topic} | I'm studying {topic}. Why | I have a question about {topic}. What |
        Tell me about {topic} and | What is the difference between {topic} and | In the context of {topic}, how does |
        Describe {topic} | Why do | What are the main | Explain in simple terms how | Compare {topic} with |
        What role does {topic} | Who was | Give a short overview of {topic}, | What is | How does | What would happen if
    """), _KNOWLEDGE),
    Genre(9, 36, _items("""
        Write a short story about {topic} | Write a poem about {topic} | Write a paragraph describing {topic} |
        Write an email to | Write a letter about {topic} | Write a blog post on {topic} | Draft a polite message to |
        Write a dialogue between | Imagine you are | Write a product description for
    """), _FICTION + _DAILY_LIFE),
    Genre(24, 48, _items("""
        Write a {language} function that takes {topic} and | Write a {language} function that | Implement a |
        Write a {language} function to | Write a {language} program that works with {topic}. It should |
        In {language}, how do I | I'm working with {topic} in {language}. How | Create a {language} class for {topic} |
        Explain {topic} in {language}, with an example | Given {topic}, write {language} code to | Write a SQL query |
        Write a {language} script that | Write a bash script that | Write a function in {language} that checks |
        What does this code do?¶¶```python¶def | Fix the bug in this function:¶¶```python¶def
    """), _PROGRAMMING),
    Genre(12, 56, _items("""
        {name} has {number} {topic} | {name} buys {few} {topic} for ${number} | There are {number} {topic} in |
        {name} sells {number} {topic} every | If {few} {topic} cost | A train travels {number} | A class of {number} |
        Solve this step by step: {name} had {number} {topic} | A car drives | A recipe needs | A tank holds {number}
    """), _QUANTITIES),
    Genre(11, 44, _items("""
        Solve for x: {few}x | What is {number} | Calculate the | Find the | Here is a problem about {topic}. Find |
        Explain step by step how to work with {topic} | Simplify | What is the probability | Solve the equation |
        Prove that | The sum of | A rectangle has | Show your work on this question about {topic}: |
        What is {number}% of
    """), _MATHEMATICS),
    Genre(6, 110, _items("""
        Summarize this text about {topic}:¶¶The | Rewrite this message to sound more formal:¶¶Hey, about {topic}, |
        Fix the grammar in this paragraph:¶¶I | Give the key points of this article on {topic}:¶¶In |
        Make this shorter and clearer:¶¶When it comes to {topic}, | Rewrite this email in a friendly tone:¶¶Dear
    """), _KNOWLEDGE + _DAILY_LIFE),
]  # fmt: skip


def opener(random: Random, held_out: bool) -> tuple[str, int]:
    """A message's first words, and how many tokens may follow. Held-out prompts have topics of their own."""
    (genre,) = random.choices(_GENRES, [each.share for each in _GENRES])
    reserved = {topic for each in _GENRES for topic in each.topics[9::10]}
    words = random.choice(genre.openers).format(
        topic=random.choice([topic for topic in genre.topics if (topic in reserved) == held_out]),
        language=random.choice(_LANGUAGES),
        name=random.choice(_NAMES),
        few=random.randint(2, 9),
        number=random.choice([random.randint(10, 99), 5 * random.randint(2, 60)]),
    )
    return words, genre.tokens
