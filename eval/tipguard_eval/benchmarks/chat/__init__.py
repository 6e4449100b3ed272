"""What the user of a chatbot meets."""
