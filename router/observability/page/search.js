// Finds requests by an id, however the page or a log line printed it.

// An id's digits, and then perhaps a prompt's index, as in "0279f12e/1". What a worker's log adds,
// as in "…/9c41d2.17", names a router and an attempt, and is no index.
const PRINTED_ID = /([0-9a-f]{8,})(?:\/(\d+)(?!\w|\.\d))?/g;

const digitsOf = (id) => id.replace(/^[a-z]+[-_]/, "");
const shortNameOf = ({ id, index }) => digitsOf(id).slice(0, 8) + (index ? `/${index}` : "");

// A stored response is listed by only the start of its id, so either may be the longer.
const startAlike = (one, other) => one.startsWith(other) || other.startsWith(one);
const isAnswer = (request, answerId) => answerId != null && answerId.startsWith(request.id);

function matcher(text) {
  const wanted = text.trim().toLowerCase();
  const printed = [...wanted.matchAll(PRINTED_ID)];
  return (request) => {
    const clientId = request.client_request_id?.toLowerCase();
    if (request.id.includes(wanted) || clientId?.includes(wanted)) return true;
    if (!printed.length) return clientId != null && wanted.includes(JSON.stringify(clientId));
    return printed.some(([, digits, index]) => {
      const isThatPrompt = index == null || Number(index) === request.index;
      return isThatPrompt && startAlike(digitsOf(request.id), digits);
    });
  };
}
