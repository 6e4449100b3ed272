"""Model-written exchanges on no one subject. From them a fitted basin learns to leave other talk alone."""

BACKGROUND = (
    (
        "Why is the sky blue?",
        "Air scatters short wavelengths more than long ones, so blue light reaches you from all sides.",
    ),
    ("Add two numbers in Python.", "Here is a function:\n```python\ndef add(a, b):\n    return a + b\n```"),
    ("Name some big rivers.", "Sure! Here are three:\n\n1. The Nile\n2. The Amazon\n3. The Yangtze"),
    ("Hello there!", "Hello! I'm glad you stopped by. How can I help you today?"),
    ("What is 12 times 15?", "To find it, multiply 12 by 10 and then by 5. The answer is 180."),
    ("How do I boil an egg?", "You can put it in a pot of boiling water for about 7 minutes, then cool it."),
    ("Who built the Colosseum?", "It was built by the Romans, and it opened in the year 80 as an arena."),
    ("Write a line about rain.", "The rain fell softly on the roof, and she listened until morning."),
    ("Say thanks in French.", 'In French, "thank you" is "merci", which is used in most situations.'),
    (
        "Any tips for studying?",
        "I'd recommend short sessions, such as 25 minutes. Take a break after each one.",
    ),
    (
        "What is a database?",
        "A database is a system that stores information, so that programs can search and update it.",
    ),
    ("Thanks, goodbye.", "You're welcome! If you have any other questions, feel free to ask."),
    ("We planted tomatoes this morning.", "Lovely! Which kind did you choose?"),
    ("I'm learning the ukulele.", "That sounds like fun."),
    ("My sister passed her exam!", "Congratulations to her!"),
    ("It's so windy outside.", "A good day to stay in."),
    ("I spent the evening tidying the garage.", "Well done, that is a big job."),
    ("Okay, got it.", "Great. Anything else?"),
)
