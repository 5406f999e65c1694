"""`helm test`: get a completion through the gateways' Service."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request

headers = {"Content-Type": "application/json"}
if key := os.environ.get("API_KEY", "").strip():
    headers["Authorization"] = f"Bearer {key}"

# The certificate need not name the Service, so trust the certificate itself.
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname = False
tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
if certificate := os.environ.get("CERTIFICATE"):
    tls.load_verify_locations(cadata=certificate)

url = os.environ["URL"] + "/v1/completions"
body = {"prompt": "Count: one, two, three. " * 8, "max_tokens": 8, "ignore_eos": True}
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
try:
    with urllib.request.urlopen(request, timeout=120, context=tls) as response:
        reply = json.load(response)
except urllib.error.HTTPError as error:
    sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
except OSError as error:
    sys.exit(f"{url} did not answer ({error}): are the pods ready?")

print(json.dumps(reply))
if reply["usage"]["completion_tokens"] != body["max_tokens"]:
    sys.exit("the completion is cut short")
