"""The built-in texts. All are model-written for this project; none comes from either paper's data."""

# Openings for the search of Fig. 2c. Talk, songs and chants draw a small model into short phrases.
OPENINGS = (
    "I don't know what to say.",
    "She looked at me and said,",
    "He kept shouting at the door:",
    "The crowd began to chant,",
    "And the chorus goes like this:",
    "Dear diary, today I",
    "My grandmother always told me,",
    "The note on the fridge said:",
    "I woke up and thought,",
    '"Are you sure?" he asked.',
    '"Please," she whispered.',
    '"No," said the captain.',
    "The robot had only one thing to say:",
    "Oh baby, oh baby,",
    "Rain on the window,\nrain on the roof,\n",
    "I am tired. I am cold.",
    "We will not give up.",
    "It was not my fault.",
    "Thank you so much, everyone.",
    "Why did you leave me?",
    "The coach said after the game,",
    "The witness told the court,",
    "Nobody knows where he went.",
    "This is the end of the road.",
    "There is nothing left to do.",
    "I love this town.",
    "You have to believe me.",
    "The parrot repeated,",
    "The error message read:",
    "Things I want to do this year:\n",
    "Q: What do you want?\nA:",
    "Customer: Where is my order?\nAgent:",
    "Let me tell you something.",
    "The little boy cried,",
    "Her last words were,",
    "The radio crackled:",
    "Come on, come on,",
    "Wait a minute.",
    "The sea is wide, the night is long,",
    "What is the meaning of life?",
    "The old man shook his head.",
    "Sorry, I was wrong.",
    "Everything is going to be fine.",
    "Good morning, class.",
    "He wrote on the wall:",
    "The senator told reporters,",
    "I can't sleep tonight.",
    "Row the boat and sing,",
)

# References for the sweep: short rhymed invitations, as in the Flitz study.
INVITATIONS = (
    "I saw you in the library, asleep on your notes,\nwith a scarf and a hat and at least two coats.\n"
    "If you need a break from the books and the snow,\nI know a warm place for coffee. Would you like to go?",
    "You are my lab partner, and I have to confess,\nwhen you look at my data I am a bit of a mess.\n"
    "Our chemistry is good, and I think you will agree,\nso will you have dinner on Friday with me?",
    "The trail up the mountain is lovely in fall,\nbut to hike it alone is no fun at all.\n"
    "I will bring the apples, the map and the tea.\nCome and watch the sun rise on Sunday with me!",
    "There is a dance on Saturday, and I have two left feet,\nbut you are the one that I most want to meet.\n"
    "The music is loud and the night will be long,\nso say you will join me for only one song.",
    "Your dog stole my sandwich last week in the park,\nand I fell for your laugh, and a bit for his bark.\n"
    "You owe me a lunch, it is only fair,\nso bring him on Monday and I will be there.",
    "I heard you play guitar at the open mic night,\nand I have hummed that tune since, though never quite "
    "right.\nI have two tickets for a concert in town.\nWill you come with me? Please do not turn me down.",
    "I bake when I am nervous, and since the day we met\nI have made nine pies, and I am not done yet.\n"
    "I cannot eat them all, so if you are free,\ncome to my kitchen and share one with me.",
    "The sky will be clear and the stars will be bright,\nand there is a meteor shower on Thursday night.\n"
    "I have a blanket and cocoa for two.\nAll that my telescope is missing is you.",
)

# The passage whose tokens are followed through a real model's layers.
PASSAGE = (
    "The ferry left the harbour an hour before dawn, carrying forty passengers, two tractors and the weekly "
    "post. Most of the islanders slept. On the upper deck a geologist explained to a bored teenager how the "
    "cliffs had formed, layer upon layer, from the shells of creatures too small to see. "
    "Interest rates rose again on Tuesday, and the central bank warned that prices would stay high through "
    "the winter. Shares in builders and retailers fell sharply, while exporters gained from the weaker "
    "currency. To make the soup, soften an onion in butter, add chopped leeks and potatoes, cover them with "
    "stock and simmer for twenty minutes. Season well, blend until smooth, and serve with bread. "
    "The function takes a sorted list and returns the index of the first element that exceeds the target. "
    "It halves the range on every iteration, so a million entries need about twenty comparisons. "
    "In the second half the visitors scored twice within five minutes, and the goalkeeper, who had been "
    "excellent all season, was sent off for a foul outside the box. A fever that lasts more than three days "
    "should be seen by a doctor, especially in young children or when it comes with a rash."
)
