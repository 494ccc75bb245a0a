"""Running a program: its engines, its torch calls, its weights and its CUDA graphs."""
