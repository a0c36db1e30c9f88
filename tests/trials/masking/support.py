"""Generates secrets, the keys and URIs that hold them, and the ways in which a message quotes them."""

import json
import string
from urllib.parse import quote, quote_plus

NAMES = (
    "password|db password|passwd|ssh passphrase|secret|client secret|secret key|aws secret access key|"
    "api key|x api key|openai api key|private key|account key|token|github token|hub token|access token|"
    "comet token|session token|authorization|proxy authorization|credentials|api key prod|webhook url"
)
URIS = (
    "postgresql://ada:{}@db:5432/runs",
    "https://{}@github.com/org/repo.git",
    "https://{}:x-oauth-basic@github.com/org/repo.git",
    "redis://:{}@cache:6379/0",
    "https://acct.blob.core.windows.net/c/rows.csv?sv=2022-11-02&sig={}&sp=r",
    "https://api.example.com/rows?api_key={}&page=2",
    "https://b.s3.amazonaws.com/k?X-Amz-Expires=60&X-Amz-Signature={}",
    "host=db dbname=runs password={} sslmode=require",
    "Driver=SQL;Server=db;UID=ada;PWD={};Encrypt=yes",
    "mssql+pyodbc:///?odbc_connect=Server%3Ddb%3BPWD%3D{}%3BUID%3Dada",
    "https://example.com/get?url=https%3A%2F%2Fada%3A{}%40db%2Fruns",
)
QUOTINGS = (str, repr, json.dumps, quote, quote_plus, lambda text: repr(text.encode()), ascii)


def spelled(rng):
    words = rng.choice(NAMES.split("|")).split()
    camel = words[0] + "".join(map(str.title, words[1:]))
    joined = rng.choice(("_", "-", "")).join(words)
    return rng.choice((joined, joined.upper(), joined.title(), camel))


class Planter:
    """Each secret has a core of letters and digits, which no quoting changes, and so can be searched for."""

    def __init__(self, rng):
        self.rng, self.cores, self.values = rng, [], []

    def core(self):
        letters = string.ascii_letters + string.digits
        self.cores.append("".join(self.rng.choices(letters, k=self.rng.randint(12, 30))) + "q7Z3x")
        return self.cores[-1]

    def plain(self):
        self.values.append(self.core())
        return self.values[-1]

    def named(self):
        """Returns a key and its secret."""
        name, rng = spelled(self.rng), self.rng
        if "pass" in name.lower() and rng.random() < 0.3:
            value = rng.randrange(10**9, 10**10)
            self.cores.append(str(value))
        elif "auth" in name.lower():
            self.values.append(self.core())
            return name, f"Bearer {self.values[-1]}"
        elif "token" in name.lower():
            value = self.core()
        else:
            value = "".join(rng.choices("'\"\\/+ é&=@%", k=rng.randint(0, 3))).join([self.core(), "z"])
        self.values.append(value)
        return name, value

    def uri(self):
        return self.rng.choice(URIS).format(self.plain())

    def settings(self, count):
        """Returns a mapping with secrets under their keys, in nested mappings, in URIs and in flags."""
        tree = {}
        for number in range(count):
            match self.rng.randrange(4):
                case 0:
                    tree[f"group{number}"] = dict([self.named()])
                case 1:
                    tree[f"group{number}"] = {"sources": [{"headers": dict([self.named()])}]}
                case 2:
                    tree[f"group{number}"] = self.uri()
                case 3:
                    name, value = self.named()
                    flags = self.rng.choice(([f"--{name}", str(value)], [f"--{name}={value}"]))
                    tree[f"group{number}"] = ["--rows", "3", *flags]
        return tree

    def quoted(self):
        return " ".join(self.rng.choice(QUOTINGS)(str(value)) for value in self.values)

    def found_in(self, content):
        """Also finds a secret that is cut short, or lies in a pickle that is written in hex, as Tune's is."""
        content = content if isinstance(content, bytes) else content.encode()
        starts = (core[:10].encode() for core in self.cores)
        return [each for each in starts if each in content or each.hex().encode() in content]

    def leaks(self, *folders):
        files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        return {str(path): found for path in files if (found := self.found_in(path.read_bytes()))}
