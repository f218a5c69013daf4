"""The launcher.

`python -m traintape` replaces itself with a plain `python script`, so that the script sees nothing
of it. Recording comes in through a `sitecustomize` on PYTHONPATH, which Python children inherit.
"""

#: The environment variable that holds the launch's settings as JSON.
SETTINGS = "TRAINTAPE_LAUNCH"
