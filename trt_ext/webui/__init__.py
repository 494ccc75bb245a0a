"""The only code that imports the WebUI or Gradio."""
