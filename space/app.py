from hubconv_space.server import serve

serve()
