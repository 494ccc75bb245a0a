from trt_ext.webui.extension import register
from trt_ext.webui.host.section import Section

register()

__all__ = ["Section"]  # the WebUI looks for Script classes among this file's names
