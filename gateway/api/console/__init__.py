"""The pages for a browser: the console at `/`, and the API's reference at `/docs`."""
