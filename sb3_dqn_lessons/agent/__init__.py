"""LessonDQN and its parts."""
